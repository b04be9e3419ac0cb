"""The messages of a run's next model request, as encoded JSON. `RunState` feeds it the trail's blocks."""

from collections.abc import Collection

from errands.domain.json_codec import encode_json
from errands.domain.omission import omit_content

_CACHE_LOOKBACK_BLOCKS = 20  # The prompt cache searches this many blocks before a breakpoint.


class Conversation:
    def __init__(self) -> None:
        self.open_server_calls: dict[str, str] = {}
        """The tool name of each server call that has no result yet, by tool_use_id."""
        self._history: list[bytes] = []
        """Messages that the model has replied to. Changing one would invalidate the cache and thinking signatures."""
        self._history_before_omissions: list[bytes] = []
        self._goal_blocks: list[bytes] = []
        self._reply_blocks: list[bytes] = []
        self._result_blocks: dict[str, bytes | None] = {}
        """By tool_use_id, in the order of the calls."""
        self._note_blocks: list[bytes] = []

    def build_messages(self) -> list[bytes]:
        history = self._history
        new_block_count = len(self._reply_blocks) + len(self._result_blocks)
        if history and new_block_count >= _CACHE_LOOKBACK_BLOCKS and history[-1].startswith(b'{"role":"user"'):
            history = [*history[:-1], history[-1].removesuffix(b"}]}") + b',"cache_control":{"type":"ephemeral"}}]}']
        return history + self._build_latest_messages()

    def add_goal(self, block: bytes) -> None:
        self._goal_blocks.append(block)

    def add_attachment(self, block: bytes) -> None:
        self._goal_blocks.insert(-1, block)

    def begin_reply(self, *, is_empty: bool) -> None:
        """The API rejects an empty message, so an empty reply is left out."""
        self._history_before_omissions = []
        if not is_empty:
            self._history += self._build_latest_messages()
            self._clear_latest_messages()

    def add_reply_block(self, block: bytes) -> None:
        self._reply_blocks.append(block)

    def set_result(self, tool_use_id: str, block: bytes | None) -> None:
        """None reserves the position of a call whose result is pending."""
        self._result_blocks[tool_use_id] = block

    def add_note(self, text: str) -> None:
        self._note_blocks.append(encode_json({"type": "text", "text": text}))

    def omit_content(self, media_paths: Collection[str]) -> None:
        messages = self._history + self._build_latest_messages()
        self._history_before_omissions = self._history_before_omissions or messages
        self._history = omit_content(messages, media_paths)
        self._clear_latest_messages()

    def restore_omitted_content(self) -> None:
        """Undo the omissions since the last reply, which did not make the API accept the request."""
        self._history, self._history_before_omissions = self._history_before_omissions or self._history, []

    def _build_latest_messages(self) -> list[bytes]:
        """The last reply and the user message after it. While a server call is open, the API accepts only results."""
        notes = [] if self.open_server_calls else self._note_blocks
        user_blocks = [*self._goal_blocks, *filter(None, self._result_blocks.values()), *notes]
        messages = (b"assistant", self._reply_blocks), (b"user", user_blocks)
        return [b'{"role":"%s","content":[%s]}' % (role, b",".join(blocks)) for role, blocks in messages if blocks]

    def _clear_latest_messages(self) -> None:
        self._goal_blocks, self._reply_blocks, self._result_blocks = [], [], {}
        if not self.open_server_calls:
            self._note_blocks = []
