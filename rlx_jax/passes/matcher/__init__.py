"""The engine that finds patterns in a jaxpr and replaces them with kernels.

One sweep goes through these modules in turn:

1. `graph` reads the jaxpr as nodes and values, and sees through small `jit` calls. `constants`
   notes which values are known while tracing.
2. A pattern looks backwards from one node. It reads `terms`, which hide reshapes, transposes and
   broadcasts behind the strided `layouts`, so that one pattern covers every such spelling.
3. It answers with a `Rewrite`, or with a `Miss` that `explain` shows. Both are in `rewrites`.
4. `driver` judges the rewrite, by the capability `table` and by rules that all patterns share.
5. `replacements` traces the new code, and `emission` writes the new jaxpr.

Read `layouts` and then `terms` first. `patterns/gating.py` is the shortest whole pattern.
"""
