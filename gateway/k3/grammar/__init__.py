"""The grammar of a K3 answer, written as xgrammar's EBNF.

xgrammar can convert a JSON schema itself, but it skips keywords without a word, lets a pattern
break out of its string, and cannot put token ids between the arguments of a call.
"""
