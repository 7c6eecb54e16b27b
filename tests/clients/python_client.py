"""The official Python client, as a pod uses it. tests/lab/clients.rs says how it is driven."""

import json
import os
import sys
import threading
from typing import Any

from kubernetes import client, watch
from kubernetes.client.exceptions import ApiException


def summary(config_map: client.V1ConfigMap) -> str:
    assert config_map.metadata and config_map.data
    return f"{config_map.metadata.name}={config_map.data['key']}"


class Pod:
    def __init__(self) -> None:
        configuration = client.Configuration(
            host=os.environ["SERVER"],
            ssl_ca_cert=os.environ["AUTHORITY"],
            api_key={"BearerToken": f"Bearer {os.environ['TOKEN']}"},
        )
        self.api = client.CoreV1Api(client.ApiClient(configuration))
        self.events: list[str] = []
        self.watches = 0

    def pages(self, namespace: str) -> list[Any]:
        items: list[Any] = []
        token = None
        while True:
            page = self.api.list_namespaced_config_map(namespace, limit=2, _continue=token)
            items.extend(item.to_dict() for item in page.items)
            token = page.to_dict()["metadata"].get("_continue")
            if not token:
                return items

    def follow(self, namespace: str) -> None:
        # Given a timeout, stream() would not renew. So it is added here, where stream() cannot see it.
        def brief_watch(**arguments: Any) -> Any:
            self.watches += 1
            return self.api.list_namespaced_config_map(namespace, timeout_seconds=1, **arguments)

        try:
            for event in watch.Watch("V1ConfigMap").stream(brief_watch):  # type: ignore[no-untyped-call]
                self.events.append(f"{event['type']} {summary(event['object'])}")
        except ApiException as error:
            self.events.append(f"FAILED {error.status} {error.reason}")
        finally:
            self.events.append("ENDED")

    def answer(self, command: list[str]) -> object:
        match command:
            case ["get", namespace, name]:
                return self.api.read_namespaced_config_map(name, namespace).to_dict()
            case ["secret", namespace, name]:
                return self.api.read_namespaced_secret(name, namespace).to_dict()
            case ["list", namespace]:
                return self.pages(namespace)
            case ["watch", namespace]:
                threading.Thread(target=self.follow, args=[namespace], daemon=True).start()
                return "started"
            case ["events"]:
                return self.events
            case ["watches"]:
                return self.watches
        raise ValueError(f"unknown command: {command}")


def main() -> None:
    pod = Pod()
    for line in sys.stdin:
        try:
            answer = pod.answer(line.split())
        except ApiException as error:
            answer = {"code": error.status, "status": json.loads(error.body or "null")}
        print(json.dumps(answer, default=str), flush=True)


if __name__ == "__main__":
    main()
