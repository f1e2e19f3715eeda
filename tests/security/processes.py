from tests.support.inline import InlineShell


def processes_of(stack):
    """What `trimtab status` lists, even if a busy machine makes one of them slow to answer."""
    return InlineShell(stack).json("status", status=None)["processes"]
