"""Go's text/template over strings and lists of strings, within limits on time and size."""

from trimtab_manifests.gotemplate.evaluation import Budget, Template
from trimtab_manifests.gotemplate.tokens import TemplateError

__all__ = ["Budget", "Template", "TemplateError"]
