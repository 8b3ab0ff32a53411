package panewise.flink;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * One stage of the job, as the planner describes it. The <em>planner</em> is a short run of the
 * user's program, before the Flink job is built.
 *
 * @param index the position of the stage in the plan
 * @param name the name of the stage's first step
 * @param steps the names of the stage's steps, for Flink's web interface
 * @param instances the stage's parallelism
 * @param isKeyed whether the stage has keyed state
 * @param receivers the indexes of the stages that this stage sends to, each listed once
 */
record StageLayout(int index, String name, String steps, int instances, boolean isKeyed, List<Integer> receivers)
        implements Serializable {
    /** The number of strings in the planner's description of one stage. */
    private static final int FIELDS_PER_STAGE = 5;

    /** Parses the planner's descriptions of all stages. */
    static List<StageLayout> parse(List<String> fields) {
        List<StageLayout> stages = new ArrayList<>();
        for (int start = 0; start < fields.size(); start += FIELDS_PER_STAGE) {
            String name = fields.get(start);
            String steps = fields.get(start + 1);
            int instances = Integer.parseInt(fields.get(start + 2));
            boolean isKeyed = Boolean.parseBoolean(fields.get(start + 3));
            List<Integer> receivers = Arrays.stream(fields.get(start + 4).split(" "))
                    .filter(receiver -> !receiver.isEmpty())
                    .map(Integer::valueOf)
                    .distinct()
                    .toList();
            stages.add(new StageLayout(stages.size(), name, steps, instances, isKeyed, receivers));
        }
        return stages;
    }
}
