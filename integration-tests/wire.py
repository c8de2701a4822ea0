"""HTTP on bare sockets, for what a well-behaved client library won't do."""

import http.client
import json
import socket


def connect(server, data=b"", receive_buffer=None):
    """A connection that has sent `data`. Closing it hangs up."""
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", server.http.base_url.port))
    connection.sendall(data)
    return connection


def head(length, route="/generate", more=""):
    return f"POST {route} HTTP/1.1\r\nhost: localhost\r\n{more}content-length: {length}\r\n\r\n".encode()


def request(route="/generate", **parameters):
    body = json.dumps({"inputs": "a", "parameters": parameters}).encode()
    return head(len(body), route) + body


def answer(connection):
    """The next response, with its body as `content`."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.content = response.read()
    return response


def refusal(connection, status):
    response = answer(connection)
    assert response.status == status, response.content
    assert response.getheader("retry-after") == ("1" if status == 429 else None)
    return json.loads(response.content)["error"]
