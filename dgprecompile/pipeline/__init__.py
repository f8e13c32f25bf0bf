"""The only place that joins the stages: planning, discovery, the compiler and the cache."""
