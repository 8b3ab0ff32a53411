// The response to `/api/state` is a `State`. Numeric times are milliseconds since the epoch, rates
// are elements per second, and shares run from 0 to 1.

/** One step of the pipeline. `rejected` counts its dead letters. */
interface Step {
  name: string;
  /** The source location of the step, as file and line. */
  place: string;
  kind: string;
  windowing: string;
  /** The step's row in the drawing of the graph. */
  row: number;
  /** The step's column in the drawing of the graph. */
  lane: number;
  /** The number of the step's stage, counting from 1. */
  stage: number;
  /** The number of the step's instances, or 0 if they run on a cluster. */
  workers: number;
  received: number;
  emitted: number;
  late: number;
  dropped: number;
  rejected: number;
  rate_in: number;
  rate_out: number;
  /** The greatest share of time that any worker spends in this step. */
  busy: number;
  /** The greatest share of time for which any worker of this step is under back pressure. */
  blocked: number;
  /** A source's backlog of unread input. */
  lag: number | null;
  /** The output watermark as an RFC 3339 time, or "ended". */
  watermark: string | null;
  state_keys: number;
  state_bytes: number;
  /** The optimisations that apply to the step, such as combining before the shuffle. */
  fast_paths: string[];
  /** The most frequent keys. `text` is null while sampling is off, or if the key is too long. */
  keys: { share: number; text: string | null }[];
  /** Whether the page can draw the panes of a key in this step. */
  has_panes: boolean;
}

/** The job's statistics at one moment. */
interface HistoryPoint {
  time: number;
  /** The rate at which the sources emit elements. */
  read: number;
  /** The rate at which the sinks receive elements. */
  written: number;
  /** The seconds by which the lowest watermark is behind the wall clock. */
  watermark_lag: number | null;
  /** The largest backlog of any source. */
  source_lag: number | null;
}

/** One entry of the diagnosis. */
interface Finding {
  symptom: string;
  step: { name: string };
  text: string;
  help: string | null;
  /** Whether the symptom delays or loses output. */
  is_problem: boolean;
}

/** The latest elements and panes of the key that the user has chosen. */
interface Trace {
  /** The index of the traced step. */
  step: number;
  key: string;
  /** The diagram, or null until the key has been seen. */
  svg: string | null;
  table: string;
}

interface State {
  name: string | null;
  status: string;
  time: number;
  /** Whether the switch "Sample data" is on, so that the response includes the user's data. */
  sampling: boolean;
  has_checkpoints: boolean;
  read: number;
  written: number;
  late: number;
  dropped: number;
  rejected: number;
  steps: Step[];
  edges: [from: number, to: number, isShuffle: boolean][];
  findings: Finding[];
  history: HistoryPoint[];
  checkpoints: { id: number; time: number; bytes: number }[];
  /** The latest errors. `text` is null while sampling is off. */
  errors: { time: number; step: string | null; kind: string; text: string | null }[];
  notices: string[];
  metrics: { name: string; value: string }[];
  trace: Trace | null;
}
