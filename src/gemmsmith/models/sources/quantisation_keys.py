"""The keys of a checkpoint's quantisation config: those that are read, and those that cannot change a result."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BaseModel, Field, model_validator

from gemmsmith.models.formats import ALL_OF_K

MAX_RULES = 200

_PROVENANCE = "meta producer provider autoround_version model_name_or_path model_file_base_name quantization_status"
_CALIBRATION = """
    act_group_aware amp batch_size block_name_to_quantize cache_block_outputs damp_auto_increment damp_percent dataset
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input global_compression_ratio
    gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr model_seqlen module_name_preceding_first_block mse
    nsamples pad_token_id seqlen to_quant_block_names tokenizer true_sequential
"""
_OTHER_LOADERS = """
    dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse run_compressed
    use_cuda_fp16 use_exllama use_optimized_inference
"""
# Activations get their scales at run time, and the key-value cache stays in 16 bits.
_ACTIVATIONS = """
    act_per_tensor activation_scale_ub activation_scheme kv_cache_deployment_supported kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_scheme
"""
_SHOWN_BY_TENSORS = """
    has_zero_point modules_to_convert pre_quant_scale scale_dtype scale_fmt weight_per_tensor zero_point
"""
_SYNONYMS = "method q_group_size w_bit wbits"


class _Settings(BaseModel, str_max_length=10_000, str_strip_whitespace=True, extra="allow"):
    harmless: ClassVar[str] = ""  # the other keys that it may have, separated by spaces
    understood: ClassVar[dict[str, str]] = {}  # and those that may have only one value

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def unknown(self) -> Iterator[str]:
        """Each setting, at any depth, that is neither read nor known to be harmless."""
        harmless = set(self.harmless.split())
        for key, value in self:
            if key in self.understood:
                if value and str(value).lower() != self.understood[key]:
                    yield f"{key} = {value!r:.50}"
            elif key not in type(self).model_fields:
                if key not in harmless and value not in ("", [], {}):
                    yield f"{key:.100} = {value!r:.50}"
            elif isinstance(value, _Settings):
                yield from (f"{key}.{setting}" for setting in value.unknown())
            elif isinstance(value, dict):
                parts = ((name, part) for name, part in value.items() if isinstance(part, _Settings))
                yield from (f"{key}.{name:.100}.{setting}" for name, part in parts for setting in part.unknown())


class Values(_Settings):
    """How compressed-tensors describes weights or activations."""

    harmless = "dynamic observer observer_kwargs scale_dtype zp_dtype"

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int = ALL_OF_K
    block_structure: list[int] = []
    actorder: str | bool = False


class _Group(_Settings):
    harmless = "format output_activations"

    targets: list[str] = ["Linear"]
    weights: Values | None = None
    input_activations: Values | None = None


class _Sparsity(_Settings):
    harmless = "global_sparsity ignore registry_requires_subclass sparsity_structure targets"

    format: str = "dense"


class _Place(_Settings, extra="ignore"):
    location: str = ""


class _Transform(_Settings, extra="ignore"):
    """Only its places matter: one of weights was applied before they were saved, and any other is refused."""

    apply: list[_Place] = []


class _Transforms(_Settings):
    config_groups: dict[str, _Transform] = {}


class _Algorithm(_Settings):
    harmless = "group_size has_zero_point pre_quant_scale"

    quant_algo: str


class Settings(_Settings):
    """The keys of every method that is read."""

    harmless = f"{_PROVENANCE} {_CALIBRATION} {_OTHER_LOADERS} {_ACTIVATIONS} {_SHOWN_BY_TENSORS} {_SYNONYMS}"
    understood: ClassVar = {"pack_dtype": "int32", "data_type": "int", "weight_scale_semantics": "inverse"}

    quant_method: str = Field("", validation_alias=AliasChoices("quant_method", "method"))
    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []
    llm_int8_skip_modules: list[str] = []
    ignore: list[str] = []
    exclude: list[str] = []
    exclude_modules: list[str] = []
    # fp8
    weight_block_size: list[int] = []
    fmt: str = "e4m3"
    expert_dtype: str = ""
    weight_scale_method: str = ""  # these two are GPTQModel's
    weight_scale_semantics: str = ""
    # gptq and awq
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit", "wbits"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    checkpoint_format: str = ""
    format: str = ""  # GPTQModel's later name for it
    is_marlin_format: bool = False
    rotation: str = ""  # GPTQModel's, which it applies to the input of each down_proj
    version: str | float = "gemm"  # of AWQ's layout
    backend: str = ""  # where llm-awq is a layout too
    modules_in_block_to_quantize: list[list[str]] = []
    dynamic: Annotated[dict[str, dict[str, Any]], Field(max_length=MAX_RULES)] = {}  # GPTQModel's exceptions
    # compressed-tensors
    config_groups: Annotated[dict[str, _Group], Field(max_length=MAX_RULES)] = {}
    sparsity_config: _Sparsity = _Sparsity()
    transform_config: _Transforms = _Transforms()
    # ModelOpt
    quant_algo: str = ""
    quantized_layers: dict[str, _Algorithm] = {}
    # bitsandbytes
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"

    def unknown(self) -> Iterator[str]:
        yield from super().unknown()
        for pattern, changes in self.dynamic.items():
            yield from (f"dynamic.{pattern:.100}.{setting}" for setting in Settings.model_validate(changes).unknown())

    def changed(self, changes: dict[str, Any]) -> "Settings":
        """For the layers that an entry of `dynamic` matches."""
        given = Settings.model_validate(changes)
        return self.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})
