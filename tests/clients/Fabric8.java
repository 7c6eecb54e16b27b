import io.fabric8.kubernetes.api.model.ConfigMap;
import io.fabric8.kubernetes.client.Config;
import io.fabric8.kubernetes.client.ConfigBuilder;
import io.fabric8.kubernetes.client.KubernetesClient;
import io.fabric8.kubernetes.client.KubernetesClientBuilder;
import io.fabric8.kubernetes.client.KubernetesClientException;
import io.fabric8.kubernetes.client.Watcher;
import io.fabric8.kubernetes.client.WatcherException;
import io.fabric8.kubernetes.client.http.AsyncBody;
import io.fabric8.kubernetes.client.http.HttpRequest;
import io.fabric8.kubernetes.client.http.HttpResponse;
import io.fabric8.kubernetes.client.http.Interceptor;
import io.fabric8.kubernetes.client.informers.ResourceEventHandler;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicInteger;

/** The fabric8 client, as a pod uses it. tests/lab/clients.rs says how it is driven. */
public final class Fabric8 {
  /** What one watch or informer has been told. */
  private static final class Story implements Watcher<ConfigMap>, ResourceEventHandler<ConfigMap> {
    final List<String> events = new CopyOnWriteArrayList<>();

    @Override
    public void eventReceived(Action action, ConfigMap map) {
      events.add(action + " " + map.getMetadata().getName() + "=" + map.getData().get("key"));
    }

    @Override
    public void onClose(WatcherException cause) {
      events.add("FAILED " + cause.getMessage());
    }

    @Override
    public void onAdd(ConfigMap map) {
      eventReceived(Action.ADDED, map);
    }

    @Override
    public void onUpdate(ConfigMap old, ConfigMap map) {
      eventReceived(Action.MODIFIED, map);
    }

    @Override
    public void onDelete(ConfigMap map, boolean finalStateUnknown) {
      eventReceived(Action.DELETED, map);
    }
  }

  /** Counts watches over plain HTTP, to which fabric8 silently falls back if a WebSocket is refused. */
  private static final class Fallbacks implements Interceptor {
    final AtomicInteger count = new AtomicInteger();

    @Override
    public void after(HttpRequest request, HttpResponse<?> response, AsyncBody.Consumer<List<ByteBuffer>> body) {
      if (response.code() == 200 && request.uri().toString().contains("watch=true")) {
        count.incrementAndGet();
      }
    }
  }

  private static final Fallbacks FALLBACKS = new Fallbacks();

  private final Map<String, Story> stories = new ConcurrentHashMap<>();
  private final KubernetesClient client;

  private Fabric8(KubernetesClient client) {
    this.client = client;
  }

  private Story story(String name) {
    return stories.computeIfAbsent(name, unused -> new Story());
  }

  private Object answer(String[] command) {
    var maps = client.configMaps();
    return switch (command[0]) {
      case "get" -> maps.inNamespace(command[1]).withName(command[2]).get();
      case "list" -> maps.inNamespace(command[1]).list().getItems();
      case "watch" -> {
        maps.inNamespace(command[1]).watch(story(command[2]));
        yield "started";
      }
      case "inform" -> {
        maps.inNamespace(command[1]).inform(story(command[2]));
        yield "started";
      }
      case "events" -> story(command[1]).events;
      case "fallbacks" -> FALLBACKS.count.get();
      default -> throw new IllegalArgumentException("unknown command: " + command[0]);
    };
  }

  public static void main(String[] arguments) throws IOException {
    Config config =
        new ConfigBuilder(Config.empty())
            .withMasterUrl(System.getenv("SERVER"))
            .withCaCertFile(System.getenv("AUTHORITY"))
            .withOauthToken(System.getenv("TOKEN"))
            .withWatchReconnectInterval(200)
            // On a busy machine a cold JVM needs more than the usual ten seconds.
            .withConnectionTimeout(80_000)
            .withRequestTimeout(80_000)
            .build();
    var builder = new KubernetesClientBuilder().withConfig(config);
    builder.withHttpClientBuilderConsumer(http -> http.addOrReplaceInterceptor("fallbacks", FALLBACKS));
    try (var client = builder.build();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
      var pod = new Fabric8(client);
      for (String line = input.readLine(); line != null; line = input.readLine()) {
        Object answer;
        try {
          answer = pod.answer(line.split(" "));
        } catch (KubernetesClientException error) {
          answer = Map.of("code", error.getCode(), "message", String.valueOf(error.getMessage()));
        }
        System.out.println(client.getKubernetesSerialization().asJson(answer));
      }
    }
  }
}
