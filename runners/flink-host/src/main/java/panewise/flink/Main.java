package panewise.flink;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.CheckpointingOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.StateRecoveryOptions;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.SingleOutputStreamOperator;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/**
 * Has the program in this jar plan its stages, and makes a Flink job of them.
 *
 * <pre>
 * Lifeline -> Head -> a Stage for each -> Leader
 *              ^------- Meeting ------------'
 * </pre>
 */
public final class Main {
    private Main() {
    }

    /** It takes no arguments, since Flink would show them. The program's are in the jar. */
    public static void main(String[] ignored) throws Exception {
        StreamExecutionEnvironment flink = StreamExecutionEnvironment.getExecutionEnvironment();
        Map<String, String> settings = Bundle.map("settings");
        configure(flink, settings);
        try (Child planner = Child.ofBundle(Path.of(System.getProperty("java.io.tmpdir")), false)) {
            planner.write(new Frame(Frame.Tag.OPEN, Hosting.PLANNER, flink.getParallelism(), Frame.EMPTY));
            List<String> texts = Bundle.texts(planner.read().payload());
            build(flink, texts.get(0).getBytes(StandardCharsets.UTF_8), Layout.parse(texts.subList(1, texts.size())));
        }
        flink.execute(settings.get("name"));
    }

    private static void configure(StreamExecutionEnvironment flink, Map<String, String> settings) throws IOException {
        Map<String, String> wanted = new HashMap<>(Bundle.map("defaults"));
        wanted.keySet().removeAll(flink.getConfiguration().toMap().keySet());
        wanted.putAll(Bundle.map("overrides"));
        Configuration configuration = Configuration.fromMap(wanted);
        if (flink.getConfiguration().get(StateRecoveryOptions.SAVEPOINT_PATH) == null) {
            Snapshots.choose(Bundle.list("roots"), settings.get("lineage"), settings.get("savepoint"))
                    .ifPresent(path -> configuration.set(StateRecoveryOptions.SAVEPOINT_PATH, path));
        }
        flink.configure(configuration, Main.class.getClassLoader());
        if (flink.getConfiguration().get(CheckpointingOptions.CHECKPOINTS_DIRECTORY) == null) {
            throw new Failure("the cluster has no place for checkpoints, which every job on it takes\n  help: give"
                    + " --checkpoint-dir, with a place that all its machines share");
        }
    }

    private static void build(StreamExecutionEnvironment flink, byte[] plan, List<Layout> stages) {
        SingleOutputStreamOperator<byte[]> head = single(flink.fromSource(new Lifeline(),
                WatermarkStrategy.noWatermarks(), "barriers", Routes.BYTES), "panewise barriers");
        head = single(head.transform("orders", Routes.BYTES, new Factory(Head.class, Head::new)), "panewise orders");
        List<SingleOutputStreamOperator<byte[]>> built = new ArrayList<>();
        DataStream<byte[]> reports = head;
        for (Layout stage : stages) {
            DataStream<byte[]> input = head.getSideOutput(Routes.to(stage.number()));
            for (int sender = 0; sender < stage.number(); sender++) {
                if (stages.get(sender).exits().contains(stage.number())) {
                    input = input.union(built.get(sender).getSideOutput(Routes.to(stage.number())));
                }
            }
            input = stage.isKeyed() ? input.keyBy(new Routes(), Types.INT)
                    : input.partitionCustom(new Routes(), new Routes());
            Factory factory = new Factory(Stage.class, parameters -> new Stage(parameters, stage, plan));
            built.add(input.transform(stage.name(), Routes.BYTES, factory).uid("step " + stage.name())
                    // Flink's pages show a description as HTML.
                    .setDescription(stage.steps().replace("&", "&amp;").replace("<", "&lt;"))
                    .setParallelism(stage.instances()).setMaxParallelism(Routes.GROUPS));
            reports = reports.union(built.get(stage.number()));
        }
        single(reports.global().transform("commits", Routes.BYTES, new Factory.Coordinated(plan)), Leader.UID);
    }

    private static SingleOutputStreamOperator<byte[]> single(SingleOutputStreamOperator<byte[]> operator, String uid) {
        operator.getTransformation().setCoLocationGroupKey(Leader.UID);
        return operator.uid(uid).setParallelism(1).setMaxParallelism(1);
    }
}
