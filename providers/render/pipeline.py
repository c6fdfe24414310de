"""Renders a request: stage by stage with the fast paths, or else with stock vLLM as a whole."""

from typing import TYPE_CHECKING

from msgspec.structs import replace
from vllm.entrypoints.scale_out.render.serving import ServingRender
from vllm.exceptions import VLLMClientError

from ...core.errors import RequestError
from ...core.fast_paths import StepAside
from ...core.requests import RenderRequest
from ...core.results import Rendered
from ..upstream.stock.refusals import blaming_the_request, from_exception
from ..upstream.stock.serving import render_whole
from ..upstream.stock.token_routes import tokenize_whole
from .block_hashes import BlockHasher
from .options import OptionalFields
from .read import Reader
from .run import Run
from .slow_tokenizer import tokenizing_with

if TYPE_CHECKING:
    from .fast.tokens.text_tokenizer import TextTokenizer
    from .stages import Stages


class Pipeline:
    def __init__(
        self,
        stock: ServingRender,
        reader: Reader,
        stages: "Stages | None",
        texts: "TextTokenizer | None",
        hasher: BlockHasher,
        options: OptionalFields,
    ) -> None:
        """With no `stages`, stock vLLM renders every request, though perhaps with fastokens."""
        self._stock, self._reader, self._stages = stock, reader, stages
        self._texts, self._hasher, self._options = texts, hasher, options

    async def render(self, request: RenderRequest, run: Run) -> list[Rendered]:
        """Raises `RequestError` for a refusal. Any other exception is a fault of Tokenside's."""
        results = await self._try_stages(request, run) or await self._run_stock(request, run)
        run.report.tokens += sum(result.token_count for result in results)
        return results

    async def _run_stages(
        self, stages: "Stages", request: RenderRequest, run: Run
    ) -> list[Rendered]:
        run.media.begin_render(request.attachments, stages.layout.readers(run))
        parsed = await self._reader.read(request, run)
        run.media.cache_salt = parsed.cache_salt
        with parsed.cached:
            call = stages.replier.begin(request, parsed, run)
            laid_out = []
            if spec := await call.until_prompt_is_needed():
                conversation = await stages.converser.converse(spec, parsed, run)
                for_media = spec.without_limit() if request.only_tokens else spec
                for text in await stages.templater.apply(spec, conversation, parsed, run):
                    limits = spec.tokenize_params
                    tokens = stages.tokenizer.tokenize(text, limits, parsed.cached, run)
                    laid_out.append(stages.layout.lay_out(tokens, for_media, parsed.payload, run))
        results = await call.finish(laid_out)
        self._hasher.add_hashes(results, request, parsed, run)
        self._options.add_fields(results, request, parsed, run)
        return results

    async def _run_stock(self, request: RenderRequest, run: Run) -> list[Rendered]:
        run.media.begin_render(request.attachments, None)
        run = replace(run, paths=run.paths & {"tokenizer"})
        parsed = await self._reader.read(request, run)
        run.media.cache_salt = parsed.cache_salt
        faster = self._texts.for_vllm(run) if self._texts and run.paths else None
        with blaming_the_request(), tokenizing_with(faster):
            if request.only_tokens:
                results = await tokenize_whole(self._stock, parsed.body)
            else:
                results = await render_whole(self._stock, request, parsed.body)
        self._hasher.add_hashes(results, request, parsed, run)
        self._options.add_fields(results, request, parsed, run)
        return results

    async def _try_stages(self, request: RenderRequest, run: Run) -> list[Rendered] | None:
        if not (self._stages and "inline" in run.paths):
            return None
        used_before = len(run.report.fast_paths)  # A batch's requests share one report.
        run.used("inline")
        try:
            return await self._run_stages(self._stages, request, run)
        except RequestError:
            raise
        except VLLMClientError as error:
            raise from_exception(error) from error
        except StepAside as reason:  # Only the reply stage lets this out, as it spans the others.
            run.stepped_aside("reply", str(reason))
        except Exception as error:  # If the request is to blame, the stock path will raise too.
            run.faults.append(("inline", error))
        del run.report.fast_paths[used_before:]
        return None
