"""Small tokenizers of each family."""

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

CORPUS = ["the cat, naïve café. 你好吗 門前 日本語の本 🙂🙃 the end", "a thing is singing! 好好 門門 語語 🙂🙂"]


def _wrapped(tokenizer):
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def byte_level():
    """GPT-2's kind. Some tokens end one character and begin the next."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelled, _),) = split.pre_tokenize_str("門門 門")
    merges = [(spelled[2], spelled[3]), (spelled[6], spelled[7]), ("t", "h"), ("th", "e")]
    merges.insert(1, (spelled[1], spelled[2:4]))
    symbols = [*alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    return _wrapped(tokenizer)


def byte_fallback():
    """Llama 2's kind: a character outside the vocabulary is a token for each byte, and a text's first space goes."""
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁thea", "▁t", "▁a", "he", "▁the"]
    merges = [("▁", "t"), ("▁", "a"), ("h", "e"), ("▁t", "he")]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _wrapped(tokenizer)


def word_piece():
    letters = sorted(set("".join(CORPUS)) - {" "})
    symbols = ["[UNK]", "the", "##ing", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({symbol: index for index, symbol in enumerate(symbols)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return _wrapped(tokenizer)
