"""The reference workload: DeepSeek-V3's GEMMs at tensor parallel 8, with 32 experts on a rank."""

SHAPES = (
    "normal:2112x7168",
    "normal:3072x1536",
    "normal:4096x512",
    "normal:7168x2048",
    "normal:4608x7168",
    "normal:7168x2304",
    "normal:512x7168",
    "normal:7168x256",
    "contiguous:4096x7168x32",
    "contiguous:7168x2048x32",
    "masked:4096x7168x32",
    "masked:7168x2048x32",
)
MAX_M = 16384
OPTIONS = tuple(f"--shape={shape}" for shape in SHAPES)
