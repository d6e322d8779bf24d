"""The images, audio and video of a request. A client cannot make the server open what its owner has not allowed."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import httpx
from PIL import Image

from .request import Chat, Part, Refusal

MAX_FILES, MAX_BYTES, MAX_PIXELS = 16, 64 << 20, 64_000_000  # in one request
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def media_parts(chat: Chat) -> list[Part]:
    return [part for message in chat.messages for part in message.parts if part["type"] != "text"]


@dataclass(frozen=True)
class MediaSources:
    """Where media may come from, besides `data:` URLs."""

    hosts: Sequence[str] = ()
    folder: Path | None = None

    def load(self, parts: list[Part]) -> None:
        """Put each part's content in place of its URL. An image stays bytes, which each answer decodes."""
        if len(parts) > MAX_FILES:
            raise Refusal(f"a request may hold at most {MAX_FILES} images, sounds and videos", "messages", status=413)
        n_bytes, n_pixels = 0, 0
        for part in parts:
            try:
                content = self._read(part.pop("url"), MAX_BYTES - n_bytes + 1)
                image = Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS) if part["type"] == "image" else None
            except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL, Image.DecompressionBombError) as error:
                reason = error if type(error) in (Refusal, Image.DecompressionBombError) else type(error).__name__
                raise Refusal(f"the {part['type']} cannot be read: {reason}", "messages") from None
            n_bytes, n_pixels = n_bytes + len(content), n_pixels + (image.width * image.height if image else 0)
            if n_bytes > MAX_BYTES or n_pixels > MAX_PIXELS:
                limits = f"{MAX_BYTES >> 20} MiB and {MAX_PIXELS:,} pixels"
                raise Refusal(f"the media of a request may have {limits} in all", "messages", status=413)
            if image:
                part["image"] = content
            else:  # the file goes when the part does
                file = part["file"] = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
                file.write(content)
                part["path"] = file.name

    def _read(self, url: str, limit: int) -> bytes:
        """At most about `limit` bytes."""
        if url.startswith("data:"):
            with urlopen(url) as file:
                return file.read()
        if url.startswith(("http://", "https://")) and httpx.URL(url).host in self.hosts:
            content = bytearray()
            with httpx.stream("GET", url, headers={"Accept-Encoding": "identity"}, timeout=30) as response:
                for piece in response.raise_for_status().iter_raw():  # a redirect is an error
                    content += piece
                    if len(content) >= limit:
                        break
            return bytes(content)
        if self.folder and "://" not in (name := url.removeprefix("file://")):
            path = (self.folder / name).resolve()
            if path.is_relative_to(self.folder.resolve()) and path.is_file():
                with path.open("rb") as file:
                    return file.read(limit)
        raise Refusal("send it as a data: URL, or allow its place with --media-host or --media-path")
