"""Which entries and addresses count. Nothing here is connected to."""

from ipaddress import ip_address

import pytest

from text_generation_proto.launch import StartupError
from text_generation_router.images.hosts import AllowedHosts, is_public


def test_which_addresses_are_public():
    private = ["127.0.0.2", "10.1.2.3", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1", "fe80::1"]
    private += ["fd00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"]
    assert not [address for address in private if is_public(ip_address(address))]
    assert all(
        is_public(ip_address(each)) for each in ("93.184.216.34", "2606:2800::1", "64:ff9b::5db8:d822")
    )


@pytest.mark.parametrize("entry", ["https://example.com", "example.com/images", "*.example.com", "a:b"])
def test_an_entry_that_could_match_nothing_stops_the_start(entry):
    with pytest.raises(StartupError, match="--image-hosts"):
        AllowedHosts([entry])
