from tests.servers.base import Server, find_program


class Redis(Server):
    def __init__(self, port):
        super().__init__()
        self.port = port

    def build_command(self):
        server = find_program("redis-server", "redis-server")
        return [server, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
