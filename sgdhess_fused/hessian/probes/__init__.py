"""The guards know torch's nodes by private names, and would pass everything after a rename.

So on a torch that the package was not tested with, each is first tried on a case that it must
catch. Graphs that rely on one that failed are refused.
"""

from sgdhess_fused.hessian.probes.verdicts import check_guards, is_tested, run_probes

__all__ = ["check_guards", "is_tested", "run_probes"]
