package panewise.flink;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** One stage, as the program has planned it. */
record Layout(int number, String name, String steps, int instances, boolean isKeyed, List<Integer> exits)
        implements Serializable {
    private static final int FIELDS = 5;

    static List<Layout> parse(List<String> texts) {
        List<Layout> stages = new ArrayList<>();
        for (int at = 0; at < texts.size(); at += FIELDS) {
            List<Integer> exits = Arrays.stream(texts.get(at + 4).split(" ")).filter(exit -> !exit.isEmpty())
                    .map(Integer::valueOf).distinct().toList();
            stages.add(new Layout(stages.size(), texts.get(at), texts.get(at + 1), Integer.parseInt(texts.get(at + 2)),
                    Boolean.parseBoolean(texts.get(at + 3)), exits));
        }
        return stages;
    }
}
