"""The built-in graph passes."""

from glinfer._passes.attention import recognise_attention
from glinfer._passes.common_subexpressions import share_subexpressions
from glinfer._passes.concats import extend_concats
from glinfer._passes.rows import recognise_rows
from glinfer._passes.siblings import merge_sibling_products
from glinfer.hooks import Pass, hookimpl


@hookimpl
def glinfer_passes() -> list[Pass]:
    return [
        Pass("common subexpressions", share_subexpressions, priority=50),
        Pass("normalisation and softmax", recognise_rows, priority=40),
        Pass("attention", recognise_attention, priority=30),
        Pass("sibling products", merge_sibling_products, priority=20),
        Pass("growing concatenations", extend_concats, priority=10),
    ]
