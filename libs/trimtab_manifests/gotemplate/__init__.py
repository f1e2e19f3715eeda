"""Go's text/template over strings and lists of strings, within limits on time and size.

`tokens` cuts the source up, `parser` builds a `syntax` tree, and `evaluation` renders it.
"""

from trimtab_manifests.gotemplate.evaluation import Budget, Template
from trimtab_manifests.gotemplate.tokens import TemplateError

__all__ = ["Budget", "Template", "TemplateError"]
