"""What other servers and other routes take, and a route that lacks it must refuse.

The names are those of OpenAI, TGI, vLLM, SGLang, llama.cpp, Ollama, LoRAX and transformers.
"""

from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    instead: str
    off: tuple[Any, ...] = (False,)  # beside empty ones, the values that ask for nothing. False equals 0

    def asks(self, value: Any) -> bool:
        return not is_empty(value) and value not in self.off


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def _each(names: str, instead: str, *off: Any) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), Unsupported(instead, off or (False,)))


_LEAVE = "leave it out"
_SAMPLERS = "use `top_k`, `top_p`, `min_p`, `typical_p` or a warper"
_INSIDE = "put it inside `grammar`, beside `type`"
_CHAT = "use /v1/chat/completions"

OPTIONS = {
    # Holders of further settings
    **_each("extra_body", "a client library merges it into the body; over HTTP, send its fields themselves"),
    **_each(
        "parameters params options sampling_params generation_config generate_kwargs model_kwargs "
        "extra_args vllm_xargs custom_params nvext",
        "send the settings in it as fields of their own",
    ),
    # Adapters
    **_each(
        "merged_adapters adapter adapters adapter_name adapter_names adapter_path adapter_version "
        "lora lora_id lora_name lora_path lora_request lora_adapter lora_adapters",
        "pick one of --lora-adapters with `adapter_id` or `model`",
    ),
    **_each("adapter_source", "adapters are loaded at start-up, by --lora-adapters", "hub", "local"),
    # Constraints
    **_each(
        "structural_tag grammar_lazy grammar_triggers allowed_token_ids schema guided_decoding",
        "use `grammar` or `tools`",
    ),
    **_each("whitespace extra_keys syntax", _INSIDE),
    **_each("functions", "use `tools`"),
    **_each("function_call", "use `tool_choice`", "none"),
    # Choosing tokens
    **_each("logits_processors logits_processor custom_logit_processor", "use `warpers`"),
    **_each("bad_words_ids suppress_tokens sequence_bias", "use `logit_bias` or `bad_words`"),
    **_each(
        "mirostat mirostat_mode dynatemp_range xtc_probability top_a epsilon_cutoff eta_cutoff penalty_alpha",
        _SAMPLERS,
    ),
    **_each("top_n_sigma adaptive_target", _SAMPLERS, 0, -1),
    **_each("tfs_z", _SAMPLERS, 1),
    **_each("min_keep", _LEAVE, 0, 1),
    **_each(
        "samplers",
        "the order of sampling is fixed",
        ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
        ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ),
    **_each("repeat_last_n", "`repetition_penalty` looks at the whole context", -1, 64),
    **_each("no_repeat_ngram_size repetition_detection", "use the warper `dry`"),
    **_each("use_beam_search", "use `best_of`"),
    **_each("num_beams length_penalty", "there is no beam search; use `best_of`", 1),
    **_each("watermarking", "use `watermark`"),
    # Ending
    **_each("stop_regex", "use `stop` or `grammar`"),
    **_each("t_max_predict_ms max_time n_indent max_length", "limit the number of new tokens", 0, -1),
    # The prompt
    **_each("apply_chat_template chat_template template", "chat routes use the model's own template"),
    **_each("system system_prompt instructions documents", "put the text into the prompt or a message"),
    **_each("images image_data", "put an image into the prompt or a message"),
    **_each("input_ids context", "give token ids as the `prompt` of /v1/completions"),
    **_each("truncation_side", "`truncate` keeps the end of the prompt", "left"),
    **_each("n_keep n_discard num_keep shift", "the context is never shifted", 0, 4),
    **_each(
        "suffix input_prefix input_suffix input_extra prompt_embeds audio audio_data video_data "
        "mm_processor_kwargs media_io_kwargs images_config video_config max_dynamic_patch min_dynamic_patch "
        "web_search_options session_params kv_transfer_params priority",
        _LEAVE,
    ),
    **_each("modalities", "the output is text", ["text"]),
    **_each("verbosity", "ask for it in the prompt", "medium"),
    # What is returned
    **_each(
        "prompt_logprobs", "use `echo` with `logprobs` on /v1/completions, or `decoder_input_details`", None
    ),
    **_each(
        "return_token_ids return_prompt_token_ids return_tokens return_tokens_as_token_ids return_logprob "
        "top_logprobs_num logprob_token_ids token_ids_logprob",
        "use `details` and `top_n_tokens` on /generate",
    ),
    **_each("return_prompt_text return_token_offsets", "use /tokenize or /chat_tokenize"),
    **_each(
        "return_hidden_states return_routed_experts return_meta_info return_sampling_mask return_progress "
        "response_fields timings_per_token",
        _LEAVE,
    ),
    **_each("skip_special_tokens", "use `details` on /generate, which lists special tokens", True),
    **_each(
        "include_reasoning separate_reasoning stream_reasoning", "thinking is in `reasoning_content`", True
    ),
    **_each("reasoning_format", "thinking is in `reasoning_content`", "auto", "deepseek"),
    **_each("parse_tool_calls detokenize", _LEAVE, True),
    # Those of our other routes
    **_each("inputs prompt messages", "this route takes its text in another field"),
    **_each("tools tool_prompt chat_template_kwargs reasoning_effort show_schema", _CHAT),
    **_each("tool_choice", _CHAT, "none", "auto"),
    **_each("n", "use `best_of`, or a /v1 route", 1),
    **_each("logprobs top_logprobs", "use `details` and `top_n_tokens`, or `logprobs` on /v1"),
    **_each("details decoder_input_details", "use `logprobs`, or /generate"),
}

MESSAGE = {
    **_each("images", "use a part of the type `image_url` in `content`"),
    **_each("function_call", "use `tool_calls`"),
    **_each("tools", "put `tools` beside `messages`"),
    **_each("audio", _LEAVE),
}
FUNCTION = _each("properties required", "put it into the schema under `parameters`")
CUSTOM_TOOL = _each("parameters input_schema grammar", "use `format`, or a tool of the type `function`")
TOOL = _each("parameters input_schema properties required", "put the schema under `function.parameters`")

# These change no answer here, or only tune a setting that is refused. They are no misspellings.
HARMLESS = frozenset(
    {
        *("user", "store", "metadata", "service_tier", "prediction", "prompt_cache_key", "safety_identifier"),
        *("model", "models", "mode", "stream", "stream_options", "parallel_tool_calls", "cache_prompt"),
        *("keep_alive", "use_cache", "wait_for_model", "num_ctx", "mirostat_tau", "mirostat_eta"),
        *("guided_decoding_backend", "content", "type", "step", "speed", "dont_load_model"),
    }
)
