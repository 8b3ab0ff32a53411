package panewise.flink;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.CheckpointingOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.StateRecoveryOptions;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.SingleOutputStreamOperator;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.OutputTag;
import panewise.cluster.ChildProcess;
import panewise.cluster.Frame;
import panewise.cluster.JobJar;
import panewise.cluster.ProgramException;

/**
 * The entry point of a job's jar. It runs the user's program as the <em>planner</em>, which
 * describes the job's stages, and then builds and executes a Flink job of those stages.
 *
 * <pre>
 * BarrierSource -> HeadOperator -> a StageOperator for each stage -> LeaderOperator
 *                       ^---------- commands, by LeaderChannel -----------'
 * </pre>
 *
 * <p>Savepoints store state under the operators' uids, so the uids here must never change.
 *
 * <p>The <em>leader</em> is the child process of the {@link LeaderOperator}. It commits the sinks,
 * and sends commands such as "start" and "drain" to the processes that run the stages.
 */
public final class Main {
    private static final String BARRIER_SOURCE_UID = "panewise barriers";
    private static final String HEAD_UID = "panewise orders";
    /** The start of a stage's uid, which the name of the stage follows. */
    private static final String STAGE_UID_PREFIX = "step ";

    private Main() {
    }

    /**
     * Runs the job. This method takes no arguments, because Flink's web interface would show them.
     * The arguments of the user's program are in the jar instead.
     */
    public static void main(String[] ignored) throws Exception {
        try {
            planAndExecute();
        } catch (ProgramException error) {
            throw Failure.from(error);
        }
    }

    private static void planAndExecute() throws Exception {
        StreamExecutionEnvironment flink = StreamExecutionEnvironment.getExecutionEnvironment();
        Map<String, String> settings = JobJar.readMap("settings");
        configure(flink, settings);
        Path temporaryDirectory = Path.of(System.getProperty("java.io.tmpdir"));
        try (ChildProcess planner = ChildProcess.startFromJar(temporaryDirectory, false)) {
            planner.writeData(new Frame(Frame.Tag.OPEN, Frame.PLANNER, flink.getParallelism(), Frame.EMPTY));
            // The answer is the job's layout (its parallelism) as JSON, followed by the
            // descriptions of the stages.
            List<String> answer = JobJar.splitZeroTerminated(planner.read().payload());
            byte[] jobLayout = answer.get(0).getBytes(StandardCharsets.UTF_8);
            List<StageLayout> stages = StageLayout.parse(answer.subList(1, answer.size()));
            buildGraph(flink, jobLayout, stages);
        }
        flink.execute(settings.get("name"));
    }

    /**
     * Applies the job's options to Flink, and chooses the checkpoint or savepoint to start from.
     */
    private static void configure(StreamExecutionEnvironment flink, Map<String, String> settings)
            throws IOException, ProgramException {
        Map<String, String> options = new HashMap<>(JobJar.readMap("defaults"));
        // A default applies only if the cluster does not set the option.
        options.keySet().removeAll(flink.getConfiguration().toMap().keySet());
        options.putAll(JobJar.readMap("overrides"));
        Configuration configuration = Configuration.fromMap(options);
        // A savepoint that was given to Flink itself, as by `flink run -s`, takes precedence.
        if (flink.getConfiguration().get(StateRecoveryOptions.SAVEPOINT_PATH) == null) {
            Optional<String> snapshot = SnapshotFinder.findSnapshotToRestore(
                    JobJar.readList("roots"), settings.get("lineage"), settings.get("savepoint"));
            if (snapshot.isPresent()) {
                configuration.set(StateRecoveryOptions.SAVEPOINT_PATH, snapshot.get());
            }
        }
        flink.configure(configuration, Main.class.getClassLoader());
        if (flink.getConfiguration().get(CheckpointingOptions.CHECKPOINTS_DIRECTORY) == null) {
            throw new Failure("the cluster has no checkpoint directory, and every job on Flink takes checkpoints"
                    + "\n  help: give --checkpoint-dir a path or URL that all the cluster's machines share");
        }
    }

    /** Adds all the job's operators. A stage sends only to stages that come later in the list. */
    private static void buildGraph(StreamExecutionEnvironment flink, byte[] jobLayout, List<StageLayout> stages) {
        SingleOutputStreamOperator<byte[]> barriers =
                flink.fromSource(new BarrierSource(), WatermarkStrategy.noWatermarks(), "barriers", RecordRouter.BYTES);
        placeInLeaderSlot(barriers, BARRIER_SOURCE_UID);
        OperatorFactory headFactory = new OperatorFactory(HeadOperator.class, HeadOperator::new);
        SingleOutputStreamOperator<byte[]> head = barriers.transform("commands", RecordRouter.BYTES, headFactory);
        placeInLeaderSlot(head, HEAD_UID);

        List<SingleOutputStreamOperator<byte[]>> stageOperators = new ArrayList<>();
        DataStream<byte[]> leaderInput = head;
        for (StageLayout stage : stages) {
            OutputTag<byte[]> toStage = RecordRouter.outputTo(stage.index());
            DataStream<byte[]> input = head.getSideOutput(toStage);
            for (int sender = 0; sender < stage.index(); sender++) {
                if (stages.get(sender).receivers().contains(stage.index())) {
                    input = input.union(stageOperators.get(sender).getSideOutput(toStage));
                }
            }
            SingleOutputStreamOperator<byte[]> operator = addStage(input, stage, jobLayout);
            stageOperators.add(operator);
            leaderInput = leaderInput.union(operator);
        }

        OperatorFactory leaderFactory = new OperatorFactory.ForLeader(jobLayout);
        SingleOutputStreamOperator<byte[]> leader =
                leaderInput.global().transform("commits", RecordRouter.BYTES, leaderFactory);
        placeInLeaderSlot(leader, LeaderOperator.UID);
    }

    /** Shuffles a stage's input to its instances, and adds the stage's operator. */
    private static SingleOutputStreamOperator<byte[]> addStage(DataStream<byte[]> input, StageLayout stage,
            byte[] jobLayout) {
        DataStream<byte[]> shuffled = stage.isKeyed()
                ? input.keyBy(new RecordRouter(), Types.INT)
                : input.partitionCustom(new RecordRouter(), new RecordRouter());
        OperatorFactory factory =
                new OperatorFactory(StageOperator.class, parameters -> new StageOperator(parameters, stage, jobLayout));
        // Flink's web interface shows a description as HTML.
        String description = stage.steps().replace("&", "&amp;").replace("<", "&lt;");
        return shuffled.transform(stage.name(), RecordRouter.BYTES, factory)
                .uid(STAGE_UID_PREFIX + stage.name())
                .setDescription(description)
                .setParallelism(stage.instances())
                .setMaxParallelism(RecordRouter.KEY_GROUPS);
    }

    /**
     * Gives an operator its uid and a single instance, which runs in the same slot as the leader.
     */
    private static void placeInLeaderSlot(SingleOutputStreamOperator<byte[]> operator, String uid) {
        operator.getTransformation().setCoLocationGroupKey(LeaderOperator.UID);
        operator.uid(uid).setParallelism(1).setMaxParallelism(1);
    }
}
