// What `/api/state` gives. Times are milliseconds since the epoch, and rates are for each second.

interface Step {
  name: string;
  place: string;
  kind: string;
  windowing: string;
  row: number;
  lane: number;
  stage: number;
  workers: number;
  received: number;
  emitted: number;
  late: number;
  dropped: number;
  rejected: number;
  rate_in: number;
  rate_out: number;
  busy: number;
  blocked: number;
  lag: number | null;
  watermark: string | null;
  state_keys: number;
  state_bytes: number;
  fast_paths: string[];
  keys: { share: number; text: string | null }[];
  has_panes: boolean;
}

interface Point {
  time: number;
  read: number;
  written: number;
  watermark_lag: number | null;
  source_lag: number | null;
}

interface State {
  name: string | null;
  status: string;
  time: number;
  sampling: boolean;
  has_checkpoints: boolean;
  read: number;
  written: number;
  late: number;
  dropped: number;
  rejected: number;
  steps: Step[];
  edges: [from: number, to: number, isShuffle: boolean][];
  findings: { symptom: string; step: { name: string }; text: string; help: string | null; is_problem: boolean }[];
  history: Point[];
  checkpoints: { id: number; time: number; bytes: number }[];
  errors: { time: number; step: string | null; kind: string; text: string | null }[];
  notices: string[];
  metrics: { name: string; value: string }[];
  trace: { step: number; key: string; svg: string | null; table: string } | null;
}
