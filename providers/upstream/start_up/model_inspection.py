"""vLLM inspects a model class in a second interpreter, to keep CUDA out of the first.

That doubles the first start, which in a container is every start, and there is no CUDA here.
"""

from vllm.model_executor.models import registry

_describe_class = registry._ModelInfo.from_model_cls


class _InspectedHere(registry._LazyRegisteredModel):
    def inspect_model_cls(self) -> object:
        return _describe_class(self.load_model_cls())


def inspect_models_here() -> None:
    models = registry.ModelRegistry.models
    for name, entry in models.items():
        if type(entry) is registry._LazyRegisteredModel:
            models[name] = _InspectedHere(entry.module_name, entry.class_name)
