"""The C runtime's classes, and what importing ours does to a user's process."""

import subprocess
import sys

# As DLRover's client does, this registers its own version of the file in the default pool.
BESIDE_DLROVER = """
import betterproto2
from google.protobuf import descriptor_pb2, descriptor_pool

before = dict(vars(betterproto2))
theirs = descriptor_pb2.FileDescriptorProto(name="dlrover/brain.proto", package="brain")
theirs.message_type.add(name="JobMeta")
descriptor_pool.Default().AddSerializedFile(theirs.SerializeToString())

from trimtab_core.messages import native_class
from trimtab_protos import brain
from trimtab_protos.native import dlrover

assert native_class(brain.JobMeta) is dlrover.JobMeta
assert dlrover.JobMeta.FromString(bytes(brain.JobMeta(uuid="a"))).uuid == "a"
assert not descriptor_pool.Default().FindMessageTypeByName("brain.JobMeta").fields
assert all(vars(betterproto2)[name] is value for name, value in before.items())
"""


def test_our_messages_touch_neither_the_default_pool_nor_betterproto():
    subprocess.run([sys.executable, "-c", BESIDE_DLROVER], check=True)
