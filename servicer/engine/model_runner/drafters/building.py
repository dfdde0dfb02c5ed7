"""Builds a trained drafter with mlx-vlm, and binds it to its target."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlx_vlm.speculative import drafters
from mlx_vlm.speculative.drafters.gemma4_assistant.gemma4_assistant import Gemma4AssistantDraftModel
from mlx_vlm.speculative.drafters.mtp_split import detect_mtp_splitter
from mlx_vlm.speculative.drafters.qwen3_dflash.dflash import DFlashAttention
from mlx_vlm.utils import load_model

from servicer.engine.model_runner import device
from servicer.engine.model_runner.drafters.assistant import GemmaAssistant
from servicer.engine.model_runner.drafters.dflash import DFlash
from servicer.engine.model_runner.drafters.model import Drafter
from servicer.engine.model_runner.drafters.mtp import MtpHead
from servicer.engine.model_runner.forward_context import MlxModel


def own_head(folder: Path) -> Any:
    """Return the module of the MTP head among a checkpoint's tensors."""
    if (splitter := detect_mtp_splitter(folder)) is None:
        raise ValueError("mlx-vlm has no MTP head for this architecture")
    return splitter.load(folder, lazy=True)


def separate(folder: Path) -> Any:
    """Return the module of a drafter that has a folder of its own."""
    return load_model(folder, lazy=True)


def bind(module: Any, target: MlxModel, dtype: str) -> tuple[Drafter, Any]:
    """Return the Drafter of a module, and its weights. It raises if the target is another's."""
    device.set_dtype(module, dtype)
    parameters = module.parameters()  # before some of the target's become its own too
    view = _as_mlx_vlm_sees(target.module)
    kind = drafters.resolve_drafter_kind(None, config=module.config)
    drafters.validate_drafter_compatibility(view, module, kind)
    module.bind(view)
    if isinstance(module, Gemma4AssistantDraftModel):
        return GemmaAssistant(module), parameters
    if hasattr(module, "_forward_tokens") and hasattr(module, "_next_position"):
        return MtpHead(module, target.module), parameters
    is_plain = kind == "dflash" and all(
        type(getattr(layer, "self_attn", None)) is DFlashAttention for layer in module.layers
    )
    if is_plain and "dspark" not in type(module).__module__:
        return DFlash(module, target), parameters
    raise ValueError(
        f"{type(module).__name__} is not an MTP head, DFlash or Gemma 4's assistant as they are "
        "known here"
    )


def _as_mlx_vlm_sees(model: Any) -> Any:
    """Describe a model of either library by the attributes that mlx-vlm's drafters look for."""
    own = getattr(model, "language_model", model)
    language_model = SimpleNamespace(
        model=getattr(own, "model", own),
        lm_head=getattr(own, "lm_head", None),
        args=getattr(own, "args", None),
        config=getattr(own, "config", None) or own.args,
        # DFlash2 asks for this, which the engine does in its own way.
        rollback_speculative_cache=None,
    )
    return SimpleNamespace(language_model=language_model)
