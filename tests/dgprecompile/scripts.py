"""Makes seeded shell scripts that start `vllm serve`, and has the real bash say what that program gets."""

import random
import subprocess

NAMES = ("A", "B", "C", "D")
GIVEN = {"D": "given value", "N": "3"}

_PRINTER = """#!/bin/sh
printf '%s\\0' "${A-unset}" "${B-unset}" "${C-unset}" "${D-unset}" "$@" END >>"$RECORD"
"""
_TEXTS = ("a", "b", "8", "--tp", "x.y.z", "a/b/c", "a=b", "a#b", "'p q'", '"p  q"', "''", '""', "a\\ b", "\\;", "done")
_TEXTS += ("'{\"k\": 1}'", '"it\'s"', '"a\\"b"', "a\\\nb", "$'a\\tb'", "\u00e9", "~/x", "-n", "{}", "if", "' a'", "a,b")
_EXPANSIONS = (
    *("$V", "${V}", "$V/$W/c", "${V:-T}", "${V-T}", "${V:+T}", "${V+T}", "${V:=T}", "${V:-$W}", "${V:+--x $W}"),
    *("${#V}", "${V%.*}", "${V%%.*}", "${V#*/}", "${V##*/}", "${V/a/T}", "${V//./-}", "${V^^}", "${V,,}"),
    *("${L[@]}", "${L[*]}", "${L[0]}", "${L[N-2]}", "${#L[@]}", "$L", "${L[@]+${L[@]}}", "$@", "$*", "$1", "${2:-T}"),
    *("$#", "${@:2}", "$(echo $V)", "`echo T`", '$(echo "$V" | cat)', "$(dirname a/b/c)", "$?"),
)
_EXOTIC = ("${V:1}", "${!L[@]}", "{a,b}", "$((N>1?2:3))", "$((1<<N))", "$(printf %s T)", "${V/#a/b}", "${L[@]:1}")


class Writer:
    def __init__(self, seed):
        self.random, self.functions = random.Random(seed), []
        self.pick = self.random.choice

    def number(self, depth=2):
        if not depth or self.random.random() < 0.3:
            return self.pick(("N", "$N", "${N:-1}", "2", "7", "0", "-3", "!N", "${#L[@]}"))
        symbol = self.pick(("+", "-", "*", "+", "*", "<", ">=", "==", "!=", "&&", "||"))
        form = self.pick(("{} {} {}", "({} {} {})", "({} {} {}) / 2", "({} {} {}) % 3"))
        return form.format(self.number(depth - 1), symbol, self.number(depth - 1))

    def piece(self):
        chance = self.random.random()
        if chance < 0.45:
            return self.pick(_TEXTS)
        text = self.pick(_EXOTIC if chance > 0.995 else _EXPANSIONS)
        text = text.replace("V", self.pick(NAMES)).replace("W", self.pick(NAMES)).replace("T", self.pick(_TEXTS[:14]))
        text = f"$(({self.number()}))" if chance < 0.52 else text
        return self.pick((text, f'"{text}"', f'"<{text}>"'))

    def word(self):
        first = self.piece()
        return first + self.pick(("", "", "", "-" + self.piece(), '""' + self.piece()))

    def words(self):
        gaps = (" ", " ", " ", "  ", " \\\n  ", " `# it's a note` ")
        return "".join(self.pick(gaps) + self.word() for _ in range(self.random.randrange(4)))

    def condition(self, depth=1):
        name, text = self.pick(NAMES), self.pick(_TEXTS[:12])
        choices = [
            *("true", "false", f'[ -z "${name}" ]', f'[ -n "${{{name}:-}}" ]', f'[ "${name}" = {text} ]'),
            *(f"[[ ${name} == a* ]]", f'[[ "${name}" != {text} && $N -gt 1 ]]', '[ "$N" -le 3 ]', "test $# -eq 0"),
            *(
                f"(({self.number()}))",
                f'[ "${name}" = a -o ! "$N" = 3 ]',
                "! true | false",
                "[[ ! ( -z $1 || a == b ) ]]",
            ),
        ]
        joined = [f"{self.condition(0)} {symbol} {self.condition(0)}" for symbol in ("&&", "||") if depth]
        return self.pick([*choices, *joined, *joined, f"! {choices[2]}"])

    def block(self, depth, inside=False):
        ends = ("\n", "\n", "; ", " # a note\n", "\n\n")
        return "".join(self.statement(depth, inside) + self.pick(ends) for _ in range(self.random.randint(1, 3)))

    def statement(self, depth, inside=False):
        name, other = self.pick(NAMES), self.pick(NAMES)
        simple = (
            lambda: f"{name}={self.word()}",
            lambda: f"{name}={self.word()} {other}={self.word()}",
            lambda: f"{name}+={self.word()}",
            lambda: f"export {name}={self.word()}",
            lambda: f"{self.pick(('export', 'export -n', 'declare -x', 'unset', 'declare +x'))} {name}",
            lambda: (
                f"{self.pick(('local', 'local -x', 'declare') if inside else ('declare -x',))} {name}={self.word()}"
            ),
            lambda: f"L{self.pick(('', '+'))}=({self.words()}\n)",
            lambda: f"set --{self.words()}",
            lambda: self.pick(("shift", "set -a", "set +a", "((N++))", "((N += 2))", "N=$((N % 4))", "set -e", ":")),
            lambda: f"{self.condition()} {self.pick(('&&', '||'))} {name}={self.word()}",
            lambda: f"{name}=$(cat <<{self.pick(('E', '-E', chr(39) + 'E' + chr(39)))}\n\tx ${{{other}:+y}} 'q'\nE\n)",
            lambda: f"cat >part.sh <<E && . ./part.sh\n{name}=$N\\${other}\nE\n:",
            lambda: f"eval '{name}=${other}'",
            lambda: f"{self.pick(('', f'{name}=t '))}{self.pick([*self.functions, 'true'])}{self.words()}",
            lambda: self.pick((f"{self.condition(0)} && return 1", ":")) if inside else self.server(),
        )
        if not depth or self.random.random() < 0.6:
            return self.pick(simple)()

        def block():
            return self.block(depth - 1, inside)

        compound = (
            lambda: f"if {self.condition()}; then {block()}fi",
            lambda: f"if {self.condition()}\nthen\n{block()}elif {self.condition()}; then {block()}else {block()}fi",
            lambda: f"case {self.word()} in\na|b) {block()};;\n(*.*) ;;\n''|8) {block()};;\n*) {block()}esac",
            lambda: f"for {name} in{self.words()}; do {block()}{self.condition(0)} && break; :; done",
            lambda: f"for ((i{depth} = 0; i{depth} < 2; i{depth}++)); do {block()}done",
            lambda: f"while [ $# -gt 0 ]; do {name}+=$1; shift; done",
            lambda: f"( {block()})",
            lambda: f"{{ {block()}}} 2>/dev/null",
        )
        return self.pick(compound)()

    def server(self):
        before = self.pick(("", "", f"{self.pick(NAMES)}={self.word()} ", "time ", "env -u D ", "env A=e ", "nohup "))
        after = self.pick(("", "", " 2>&1 | cat", " >/dev/null --last", " || true"))
        return f"{before}vllm serve{self.words()}{after}"

    def script(self):
        text = "L=(); A=x.y.z; unset B C\n"
        for name in ("f", "g")[: self.random.randrange(3)]:
            text += self.pick((f"{name}() ", f"function {name} ", f"{name} ()\n")) + f"{{\n{self.block(1, True)}}}\n"
            self.functions.append(name)
        last = self.pick((self.server(), f'bash -c \'vllm serve "$A" $B "$@"\' _{self.words()}'))
        return f"{text}{self.block(2)}{self.block(2)}{last}\n"


def started_by_bash(script, folder):
    """Each start of `vllm`, as its variables and then its arguments."""
    program, record = folder / "vllm", folder / "record"
    program.write_text(_PRINTER)
    program.chmod(0o755)
    record.write_text("")
    variables = {**GIVEN, "PATH": f"{folder}:/usr/bin:/bin", "RECORD": str(record), "HOME": "/home/me"}
    subprocess.run(["bash", "-c", script], env=variables, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    return {tuple(start.split("\0")) for start in record.read_text().split("\0END\0")[:-1]}
