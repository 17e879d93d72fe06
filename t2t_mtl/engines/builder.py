"""Choosing an engine, and falling back to the eager one."""

import logging

from t2t_mtl.config.registry import AUTO, ENGINE_SPECS, import_object
from t2t_mtl.config.settings import PredictionSettings
from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.distributed.strategy import ParallelStrategy
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.engines.eager import EagerEngine
from t2t_mtl.engines.verification import verify_engine
from t2t_mtl.errors import get_first_line
from t2t_mtl.pretrained.model_source import ModelSource

logger = logging.getLogger(__name__)

# Without a backbone, a row counts as one token.
ROW_BUDGET = 2**16
# Activation memory grows with hidden size times depth. This is T5-small's.
REFERENCE_MODEL_SIZE = 512 * 6
TOKEN_BUDGET_MULTIPLE = 1024


def compute_default_token_budget(source: ModelSource | None, context: DistributedContext) -> int:
    """Return the default of `micro_batch_tokens` for the backbone `source`, equal on all ranks."""
    if source is None:
        return ROW_BUDGET
    scale = min(1, REFERENCE_MODEL_SIZE / (source.hidden_size * source.layer_count))
    multiples = int(context.profile.compute_token_budget() * scale) // TOKEN_BUDGET_MULTIPLE
    return min(context.gather_objects([max(1, multiples) * TOKEN_BUDGET_MULTIPLE]))


def build_engine(
    strategy: ParallelStrategy, settings: PredictionSettings, *, needs_gradients: bool
) -> ExecutionEngine:
    """Build the engine that `settings` select, or the eager one with its `fallback_reason` set.

    Any other engine is first compared with the eager one. `settings.micro_batch_tokens` must be resolved.
    """
    token_budget = settings.micro_batch_tokens
    assert token_budget is not None
    context = strategy.context
    engine_name = context.profile.default_engine if settings.engine == AUTO else settings.engine
    eager_engine = EagerEngine(strategy, token_budget)
    if engine_name == eager_engine.name:
        return eager_engine
    resolved_settings = settings.model_copy(update={"backbone": strategy.model.backbone_name})
    reason = resolved_settings.find_static_engine_limitation()
    if reason is None:
        try:
            engine: ExecutionEngine = import_object(ENGINE_SPECS[engine_name].class_path)(
                strategy, token_budget
            )
            verify_engine(engine, needs_gradients=needs_gradients)
        except Exception as error:  # Triton, its C compiler and graph capture share no error class.
            logger.debug("The %s engine failed its check.", engine_name, exc_info=True)
            reason = f"its check failed ({type(error).__name__}: {get_first_line(error)})"
        # Engines lay out gradients differently, so all ranks must run the same one.
        reason = next(filter(None, context.gather_objects([reason])), None)
        if reason is None:
            return engine
    logger.warning("Using the eager engine instead of the %s one: %s.", engine_name, reason)
    eager_engine.zero_gradients()
    eager_engine.fallback_reason = reason
    return eager_engine
