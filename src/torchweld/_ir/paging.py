"""The layout of a paged KV cache, and of the table that tells attention where a packed batch lies in it.

A layer's keys, like its values, are [pages, heads, PAGE_SIZE, head size]. A sequence's block table has a page for each
PAGE_SIZE tokens and each group of layers, with the groups side by side.
"""

from typing import NamedTuple

PAGE_SIZE = 16
NULL_PAGE = 0  # stands for a page that a sequence does not hold, and takes the writes of padding
TILE_TOKENS = 128  # of a work item, at most


class WorkItem(NamedTuple):
    """Neighbouring queries of a packed batch that read the same pages, as int32s in the table."""

    first: int  # token
    tokens: int  # 0 leaves the item unused
    length: int  # of the sequence, up to the last of those tokens; 0 gives zeros
    shared: int  # slots, in whole pages, that a prefix item has read for this token
    block_table: int  # where it starts in the table


class WorkSizes(NamedTuple):
    """What the host must know to launch attention. The items lie in the table in the order of these counts."""

    start: int  # of the items in the table
    decodes: int  # items of one token; item i is token i
    prefills: int  # causal items
    prefixes: int  # items whose tokens all see the same slots, and have decode items for their own
    widest: int  # tokens of a prefill item, at most
    longest: int  # slots of a decode item that splits should be planned for; 0 forbids them
    whole_prompt: int = 0  # its tokens, if the batch is one long prompt from its start
    groups: int = 1
    group: int = 0  # of this layer

    @property
    def end(self) -> int:
        """Of the items. The block tables follow."""
        return self.start + (self.decodes + self.prefills + self.prefixes) * len(WorkItem._fields)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
