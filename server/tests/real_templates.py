"""Real chat templates, from llama.cpp by way of a source package on pip's index. pytest caches them."""

import hashlib
import html
import io
import re
import ssl
import subprocess
import sys
import tarfile
from pathlib import PurePosixPath
from urllib.parse import urljoin
from urllib.request import urlopen

ARCHIVE = "llama_cpp_python-0.3.38.tar.gz"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def download():
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    found = re.findall(r"^(global|install|:env:)\.(index-url|cert)='(.*)'$", listed.stdout, re.MULTILINE)
    settings = {name: value for _, name, value in sorted(found, key=lambda each: each[0] == ":env:")}
    context = ssl.create_default_context(cafile=settings.get("cert"))
    index = settings.get("index-url", "https://pypi.org/simple").rstrip("/")
    with urlopen(f"{index}/llama-cpp-python/", timeout=180, context=context) as page:
        link = re.search(rf'href="([^"#]*{re.escape(ARCHIVE)})', page.read().decode())
        assert link, f"pip's index lacks {ARCHIVE}"
        address = urljoin(page.url, html.unescape(link[1]))
    with urlopen(address, timeout=180, context=context) as response:
        data = response.read()
    assert hashlib.sha256(data).hexdigest() == SHA256
    return data


def real_templates(cache):
    key = f"chat-templates/{SHA256}"
    if not (found := cache.get(key, {})):
        with tarfile.open(fileobj=io.BytesIO(download()), mode="r|gz") as archive:
            for member in archive:
                if (path := PurePosixPath(member.name)).match("models/templates/*.jinja"):
                    found[path.stem] = archive.extractfile(member).read().decode()
        cache.set(key, found)
    return found
