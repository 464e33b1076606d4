"""`LLM`: offline text generation."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch

from torchweld._checkpoint import files
from torchweld._compiler.report import Report, fusion_names
from torchweld._engine import inputs
from torchweld._engine.engine import Engine
from torchweld._engine.inputs import Input, Prompt
from torchweld._engine.messages import Conversation
from torchweld._engine.parallel import start
from torchweld._engine.requests import Request
from torchweld._engine.sampling import SamplingParams
from torchweld._engine.settings import Settings
from torchweld._engine.text import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with those that stopped it
    text: str  # without them; empty if the model has no tokenizer
    finish_reason: str  # "stop" or "length"


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None  # None if it came as token ids
    prompt_token_ids: list[int]
    outputs: list[Completion]


class LLM:
    """Loads a model as `load` does, compiles it, and generates text.

    `backend` is any `torch.compile` backend, or None to run eagerly; `disable` names fusions to leave
    out. `max_model_len` caps a prompt with its answer. It defaults to the model's context, or to what
    fits beside the weights in `gpu_memory_utilization` of the GPU's memory.

    `tensor_parallel_size` splits the model among that many processes, one for each GPU. It starts them
    itself, unless this process is one of several that a launcher such as torchrun has started.
    """

    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str],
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
    ) -> None:
        if not 0 < gpu_memory_utilization <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {gpu_memory_utilization}")
        model = (files.resolve(folder_or_hub_id, revision, trust_remote_code), quant, dtype, device)
        settings = Settings(*model, max_model_len, gpu_memory_utilization, backend, fusion_names(disable), cuda_graphs)
        self._engine: start.AnyEngine = start.engine(settings, tensor_parallel_size)
        self._engine.compile()

    @classmethod
    def _around(cls, model: Any, backend: str, disable: Iterable[str], compile_batches: bool) -> Self:
        """For a model that is in memory already. It takes token ids."""
        llm = cls.__new__(cls)
        llm._engine = Engine(model, Tokenizer(None), backend, fusion_names(disable))
        llm._engine.compile(compile_batches)
        return llm

    def __del__(self) -> None:
        """PyTorch's allocator would keep the memory from other processes."""
        engine = vars(self).pop("_engine", None)
        if isinstance(engine, Engine) and engine.device.type == "cuda" and not sys.is_finalizing():
            del engine
            gc.collect()
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.empty_cache()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an LLM cannot be copied or pickled, since it holds compiled code and device memory; "
            "share it, or make another in the process that needs it"
        )

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._engine.processor.tokenizer.require("calls of get_tokenizer()")

    @property
    def report(self) -> Report:
        """What fused and what did not, in every decoder layer."""
        return self._engine.report

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continues each prompt as it is, with no chat template.

        A prompt is a string, token ids, {"prompt": text} or {"prompt_token_ids": [...]}.
        `sampling_params` is for all prompts, or a list with one for each.
        """
        return self._complete(inputs.as_prompts(prompts), sampling_params, use_tqdm)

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
        # All are checked first, so that a bad one costs no finished work.
        processor, all_params, requests = self._engine.processor, _one_for_each(params, len(unparsed)), []
        prompts = processor.parser.parse(unparsed)
        for index, (prompt, own_params) in enumerate(zip(prompts, all_params, strict=True)):
            with inputs.naming(f"prompt {index}"):
                requests.append(processor.request(prompt, own_params))
        for _ in self._engine.run(requests, use_tqdm):
            pass
        return list(map(_output, prompts, requests))


def _output(prompt: Input, request: Request) -> RequestOutput:
    completion = Completion(request.tokens, request.text, str(request.finish_reason))
    return RequestOutput(prompt.text, request.prompt, [completion])


def _one_for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not (isinstance(params, Sequence) and all(isinstance(each, SamplingParams) for each in params)):
        raise TypeError(f"sampling_params must be a SamplingParams or a list of them, not {params!r:.80}")
    if len(params) != count:
        raise ValueError(f"there are {count} prompts, but {len(params)} sampling_params")
    return params
