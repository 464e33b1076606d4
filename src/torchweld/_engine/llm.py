"""`LLM`: offline text generation."""

import contextlib
import dataclasses
import gc
import os
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from transformers import PreTrainedTokenizerBase

from torchweld._checkpoint import files
from torchweld._compiler.report import Report, fusion_names
from torchweld._engine import inputs
from torchweld._engine.engine import Engine
from torchweld._engine.inputs import Prompt
from torchweld._engine.keywords import CHAT_KEYWORDS, GENERATE_KEYWORDS, LLM_KEYWORDS, naming_vllm_keywords
from torchweld._engine.limits import Options
from torchweld._engine.live import runner as live
from torchweld._engine.messages import Conversation
from torchweld._engine.outputs import RequestOutput
from torchweld._engine.parallel import start
from torchweld._engine.requests import InputProcessor, Request
from torchweld._engine.runner import Runner
from torchweld._engine.sampling import SamplingParams
from torchweld._engine.scheduler import Stats
from torchweld._engine.settings import Settings
from torchweld._engine.text import Tokenizer
from torchweld._hf.loading import loader

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a model as `load` does, compiles it, and generates text.

    Given a model that is in memory, it shares that model's weights, and each call sees them as they are then.

    `backend` is any `torch.compile` backend, or None to run eagerly; `disable` names fusions to leave
    out. `max_model_len` caps a prompt with its answer. It defaults to the model's context, or to what
    fits beside the weights in `gpu_memory_utilization` of the GPU's memory.

    `tensor_parallel_size` splits the model among that many processes, one for each GPU. It starts them
    itself, unless this process is one of several that a launcher such as torchrun has started.

    With `batch_invariant`, a request's tokens and log-probabilities do not depend on what else runs, to the bit.

    The other keywords after `revision` have vLLM's meaning. Any number of threads may call one `LLM`.
    """

    @naming_vllm_keywords(LLM_KEYWORDS)
    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str] | torch.nn.Module | None = None,
        quant: str | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        max_model_len: int | None = None,
        tensor_parallel_size: int = 1,
        gpu_memory_utilization: float = 0.9,
        backend: str | Callable[..., Any] | None = "torchweld",
        disable: Iterable[str] = (),
        cuda_graphs: bool = True,
        *,
        trust_remote_code: bool = False,
        revision: str | None = None,
        model: str | os.PathLike[str] | torch.nn.Module | None = None,
        quantization: str | None = None,
        tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
        seed: int | None = None,
        kv_cache_dtype: str = "auto",
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        enable_prefix_caching: bool | None = None,
        batch_invariant: bool = False,
    ) -> None:
        if (name := _either(folder_or_hub_id=folder_or_hub_id, model=model)) is None:
            raise TypeError("LLM needs a model: a folder, a name on the Hub, or a transformers model")
        options = Options(
            max_model_len=max_model_len,
            gpu_memory_utilization=gpu_memory_utilization,
            cuda_graphs=cuda_graphs,
            kv_cache_dtype=kv_cache_dtype,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            enable_prefix_caching=enable_prefix_caching,
            seed=seed,
            batch_invariant=batch_invariant,
        )
        if batch_invariant and tensor_parallel_size != 1:
            raise ValueError(
                "batch_invariant=True does not cover tensor_parallel_size, since ranks sum in no one order"
            )
        quant, disabled = _either(quant=quant, quantization=quantization), fusion_names(disable)
        words: Any = None if isinstance(tokenizer, str | os.PathLike) and tokenizer == name else tokenizer
        if not isinstance(words, PreTrainedTokenizerBase | None):
            words = files.resolve_tokenizer(words, trust_remote_code)
        if isinstance(name, torch.nn.Module):
            ranks = None if tensor_parallel_size == 1 else tensor_parallel_size
            _refuse_loading(
                name, quant=quant, dtype=dtype, device=device, revision=revision, tensor_parallel_size=ranks
            )
            text = Tokenizer(live.tokenizer_of(name, trust_remote_code) if words is None else words)
            self._engine = Engine(live.runner_for(name, backend, disabled, options), text, options)
        else:
            source = files.resolve(name, revision, trust_remote_code)
            settings = Settings(source, quant, dtype, device, options, backend, disabled, words)
            self._engine = start.engine(settings, tensor_parallel_size)
        self._engine.executor.warm_up()

    @classmethod
    def _around(cls, model: Any, backend: str | None, disable: Iterable[str], **keywords: Any) -> Self:
        """For a model that is in memory already. It takes token ids."""
        llm, options = cls.__new__(cls), Options(**keywords)
        llm._engine = Engine(Runner(model, backend, fusion_names(disable), options), Tokenizer(None), options)
        llm._engine.executor.warm_up()
        return llm

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """PyTorch's allocator would keep the memory from other processes."""
        if is_finalizing():  # this module's names may be gone
            return
        engine = vars(self).pop("_engine", None)
        runner = engine and engine.executor
        if isinstance(runner, Runner) and runner.device.type == "cuda":
            is_recording = torch.cuda.is_current_stream_capturing()
            if not is_recording:
                runner.synchronize()  # a step past the last answer may still read the weights
            del engine, runner
            gc.collect()
            if not is_recording:
                torch.cuda.empty_cache()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an LLM cannot be copied or pickled, since it holds compiled code and device memory; "
            "share it, or make another in the process that needs it"
        )

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._engine.processor.tokenizer.require("calls of get_tokenizer()")

    def get_default_sampling_params(self) -> SamplingParams:
        """Those that the model's generation config asks for. A call without any takes `SamplingParams()`."""
        return SamplingParams(**self._engine.default_sampling)

    def reset_prefix_cache(self) -> bool:
        """Later requests reuse nothing from before. Returns True, as vLLM's does when it succeeds."""
        self._engine.reset_prefix_cache()
        return True

    def update_weights(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Writes unquantized weights, named as by `named_parameters()`, and quantizes those of quantized layers.

        Any that are left out stay as they are. If a name, shape or value is wrong, nothing changes.
        """
        self._engine.update_weights(named_tensors)

    def sleep(self) -> None:
        """Gives the GPU's memory back. Weights that it loaded move to the host; a live model's stay where they are."""
        self._engine.sleep()

    def wake_up(self) -> None:
        self._engine.wake_up()

    @property
    def stats(self) -> Stats:
        """The running totals, as they stand now."""
        return dataclasses.replace(self._engine.stats)

    @property
    def report(self) -> Report:
        """What fused and what did not, in every decoder layer."""
        return self._engine.report

    @naming_vllm_keywords(GENERATE_KEYWORDS)
    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continues each prompt as it is, with no chat template.

        A prompt is a string, token ids, {"prompt": text} or {"prompt_token_ids": [...]}.
        `sampling_params` is for all prompts, or a list with one for each.
        """
        return self._complete(inputs.as_prompts(prompts), sampling_params, use_tqdm)

    @naming_vllm_keywords(GENERATE_KEYWORDS)
    def stream(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """As `generate`, but yields each prompt's whole output so far whenever it grows. Closing it cancels."""
        return self._outputs(*self._requests(inputs.as_prompts(prompts), sampling_params), use_tqdm=False, grows=True)

    @naming_vllm_keywords(CHAT_KEYWORDS)
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answers one list of {"role": ..., "content": ...} messages, or several, by the model's chat template."""
        chats = inputs.as_chats(
            messages,
            template_arguments=chat_template_kwargs,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self._complete(chats, sampling_params, use_tqdm)

    def _complete(self, unparsed: Sequence[Any], params: Params, use_tqdm: bool) -> list[RequestOutput]:
        with contextlib.closing(self._outputs(*self._requests(unparsed, params), use_tqdm, grows=False)) as outputs:
            return sorted(outputs, key=lambda output: output.index)

    def _requests(self, unparsed: Sequence[Any], params: Params) -> tuple[dict[Request, int], InputProcessor]:
        """With their indices, and what checked them. All are checked first, so a bad one costs no finished work."""
        self._engine.check_awake()
        live.catch_up(self._engine)
        processor, all_params, requests = self._engine.processor, _one_for_each(params, len(unparsed)), {}
        for index, (prompt, own_params) in enumerate(zip(processor.parser.parse(unparsed), all_params, strict=True)):
            with inputs.naming(f"prompt {index}"):
                requests[processor.request(prompt, own_params)] = index
        return requests, processor

    def _outputs(
        self, indices: dict[Request, int], processor: InputProcessor, use_tqdm: bool, grows: bool
    ) -> Generator[RequestOutput, None, None]:
        live.catch_up(self._engine, is_new_call=True)
        if self._engine.processor is not processor:
            raise RuntimeError("the model's layers, dtype, device or config have changed since this call was made")
        with contextlib.closing(self._engine.run(list(indices), use_tqdm)) as steps:
            for advanced in steps:
                for request in advanced:
                    if request in indices and (grows or request.finished):
                        with self._engine.lock:  # another thread may be running a step
                            if request.error is not None:
                                raise type(request.error)(f"prompt {indices[request]}: {request.error}")
                            output = request.output(indices[request])
                        if output.finished:
                            del indices[request]
                        yield output
                if grows and indices:  # its reader may have trained meanwhile
                    live.catch_up(self._engine)


def _refuse_loading(model: torch.nn.Module, **arguments: Any) -> None:
    """A live model is taken as it is, so these may only say what is so already."""
    own = live.source_of(model, "LLM")
    if arguments["dtype"] is not None and loader.resolve_dtype(arguments["dtype"]) in (None, own.dtype):
        del arguments["dtype"]
    if arguments["device"] is not None and torch.empty(0, device=arguments["device"]).device == own.device:
        del arguments["device"]
    for name in (name for name, value in arguments.items() if value is not None):
        advice = {"quant": "; call torchweld.quantize_ on it first"}.get(name, "")
        raise ValueError(f"{name}= is for a model that LLM loads, but a live model is used as it is{advice}")


def _either(**spellings: Any) -> Any:
    """An argument that has two names."""
    values = [value for value in spellings.values() if value is not None]
    if len(values) > 1:
        raise TypeError(f"give {' or '.join(spellings)}, not both")
    return next(iter(values), None)


def _one_for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not (isinstance(params, Sequence) and all(isinstance(each, SamplingParams) for each in params)):
        raise TypeError(f"sampling_params must be a SamplingParams or a list of them, not {params!r:.80}")
    if len(params) != count:
        raise ValueError(f"there are {count} prompts, but {len(params)} sampling_params")
    return params
