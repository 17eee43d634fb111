"""A small file of each format, and ways to read one."""

import pytest

from meshccl._topology import read_cluster
from meshccl._topology.report import report_of
from support.machines import smi_text

XML = """\
<system version="1">
  <cpu numaid="0" affinity="00000001,0000000f">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:12:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="80">
          <nvlink target="0000:8A:00.0" count="12" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x020700" link_speed="8 GT/s" link_width="8">
        <nic><net name="mlx5_0" speed="200000"/></nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="000000f0">
    <pci busid="0000:8a:00.0" class="0x030200" link_speed="5.0 GT/s" link_width="4">
      <gpu dev="0" sm="80">
        <nvlink target="0000:12:00.0" count="12" tclass="0x030200"/>
      </gpu>
    </pci>
  </cpu>
</system>
"""

SMI = smi_text(4, {(0, 1): 4, (2, 3): 4}, nodes=2, gpus_per_switch=2, nics=True)

DESCRIPTION = """\
{
\t"version": 1,
\t"hosts": 4,
\t"names": ["a", "b", "c", "d"],
\t"switches": [2, [2]],
\t"link_gbps": 100
}
"""

SAMPLES = {"xml": XML, "smi": SMI, "description": DESCRIPTION}


def read(folder, content):
    file = folder / "saved"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_cluster(file)


def facts(folder, content):
    return report_of(read(folder, content), None, None)


def check_refusal(folder, content, line, cause):
    """The message has the file, the line, the cause, and then advice."""
    with pytest.raises(ValueError, match=cause) as caught:
        read(folder, content)
    assert str(caught.value).startswith(f"{folder / 'saved'}, line {line}: ")
    assert "; " in str(caught.value)
