// Usage: java Send.java http|grpc ENDPOINT COMPRESSION RUNS
// Exports one small run at a time, and prints each trace id once its export has succeeded.
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.context.Context;
import io.opentelemetry.exporter.otlp.http.trace.OtlpHttpSpanExporter;
import io.opentelemetry.exporter.otlp.trace.OtlpGrpcSpanExporter;
import io.opentelemetry.sdk.trace.ReadableSpan;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.export.SimpleSpanProcessor;
import io.opentelemetry.sdk.trace.export.SpanExporter;
import java.util.List;
import java.util.concurrent.TimeUnit;

public class Send {
  public static void main(String[] args) throws InterruptedException {
    SpanExporter exporter =
        args[0].equals("grpc")
            ? OtlpGrpcSpanExporter.builder().setEndpoint(args[1]).setCompression(args[2]).build()
            : OtlpHttpSpanExporter.builder().setEndpoint(args[1]).setCompression(args[2]).build();
    // Without a processor the SDK records nothing. This one's exporter discards what it is given.
    var processor = SimpleSpanProcessor.create(SpanExporter.composite());
    var tracer = SdkTracerProvider.builder().addSpanProcessor(processor).build().get("test");
    for (int run = 0; run < Integer.parseInt(args[3]); run++) {
      Span root = tracer.spanBuilder("agent").setAttribute("gen_ai.operation.name", "invoke_agent").startSpan();
      Span chat =
          tracer
              .spanBuilder("chat")
              .setParent(Context.root().with(root))
              .setAttribute("gen_ai.operation.name", "chat")
              .setAttribute("gen_ai.usage.input_tokens", 25)
              .setAttribute("note", "\u00e9".repeat(50_000))
              .startSpan();
      chat.end();
      root.end();
      var spans = List.of(((ReadableSpan) chat).toSpanData(), ((ReadableSpan) root).toSpanData());
      if (!exporter.export(spans).join(60, TimeUnit.SECONDS).isSuccess()) {
        System.exit(1);
      }
      System.out.println(root.getSpanContext().getTraceId());
      Thread.sleep(250);
    }
    System.exit(0);
  }
}
