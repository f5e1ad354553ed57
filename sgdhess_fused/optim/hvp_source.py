"""Works out which of the four ways supplied h for a step, and refuses more than one."""

import enum

NO_HESSIAN_TERM = """\
This step needs the Hessian term H·d and got none. Supply it in one of these ways:
  optimizer.correct(loss).backward()    then step()
  loss.backward(create_graph=True)      then step()
  optimizer.step(hvps=[...])            H·d for displacements(); None where it is zero
  lookahead=True                        a first-order stand-in, with a plain backward()
For Hugging Face's Trainer, Accelerate and Lightning, see sgdhess_fused.integrations.
correction=0 turns the term off. A loss that is linear in the weights has no graph for
create_graph=True to keep: use one of the other ways. Reentrant checkpointing drops that graph:
use sgdhess_fused.checkpoint."""


class HvpSource(enum.Enum):
    CORRECTED_LOSS = "correct()"
    LOOKAHEAD = "lookahead=True"
    GIVEN = "step(hvps=...)"
    DROP_IN = "backward(create_graph=True)"
    NONE = "a plain backward()"


def identify(corrected: bool, lookahead: bool, given: bool, has_graph: bool) -> HvpSource:
    """Gradients may have a graph beside given products: the user may have taken them from it."""
    at_step = HvpSource.GIVEN if given else HvpSource.DROP_IN if has_graph else HvpSource.NONE
    if not (corrected or lookahead):
        return at_step
    source = HvpSource.CORRECTED_LOSS if corrected else HvpSource.LOOKAHEAD
    if at_step is not HvpSource.NONE:
        raise RuntimeError(
            f"Both {source.value} and {at_step.value} were used in one step, and each supplies the "
            f"Hessian term. Keep one: {source.value} needs only a plain backward() and step()."
        )
    return source
