"""The search-space files, and the profiles that are drawn from them."""

import pytest

from trimtab.errors import InvalidInputError
from trimtab_manifests.cpe.profiles import SearchSpace


def test_a_profile_has_each_files_settings_in_its_section():
    files = {
        "sysctl.int": "\ufeffa=0,25,10\r\n\r\n",
        "sysctl.float": "f=0.5,1",
        "vm.set": "a=x y,z",
    }
    space = SearchSpace(files)
    assert space.space.size == 3 * 51 * 2
    assert space.profile_text({"sysctl/a": "20", "sysctl/f": "0.5", "vm/a": "x y"}).endswith(
        "include=openshift-default\n\n[sysctl]\nf=0.50\na=20\n\n[vm]\na=x y\n"
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"kernel.int": "a=1,2"}, "kernel.int: a search-space file is named"),
        ({"vm.int": "a=1,2\nb=5,1"}, "vm.int, line 2: min 5 exceeds max 1"),
        ({"vm.int": "a=1,2,0"}, "the step is 0"),
        ({"vm.int": "a=1,2.5"}, "in whole numbers"),
        ({"vm.float": "a=1,x"}, "'x' is not a number"),
        ({"vm.set": "a=" + ",".join(map(str, range(20)))}, "at most 19 values"),
        ({"vm.set": "a"}, "must be NAME=VALUE"),
        ({"vm.set": "a=1", "vm.int": "a=1,2"}, "a is given twice"),
        ({"vm.set": ""}, "has no parameter"),
    ],
)
def test_a_bad_search_space_is_refused_by_file_and_line(files, message):
    with pytest.raises(InvalidInputError, match=message):
        SearchSpace(files)
