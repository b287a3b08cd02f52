//! What the driver aims for, and whether the figures get there. A target whose figures are missing is left out.

use serde::Serialize;

use crate::figures::{Figure, find};
use crate::flags::Flags;
use crate::scale;

const DRIVER: &str = "rbd-csi";
const RIVAL: &str = "ceph-csi";

const TIMES_FASTER: [(&str, f64); 8] = [
    ("create", 5.0),
    ("create-burst", 6.0),
    ("snapshot", 4.0),
    ("restore", 6.0),
    ("clone", 3.0),
    ("delete", 3.0),
    ("delete-burst", 4.0),
    ("stage", 3.0),
];
const FLAT: Bound = Bound::AtMost(1.2);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Serialize)]
pub struct Verdict {
    pub subject: String,
    pub measured: f64,
    pub target: Bound,
    pub is_met: bool,
}

pub fn judge(figures: &[Figure], flags: &Flags) -> Vec<Verdict> {
    against_rival(figures).into_iter().chain(across_sizes(figures, flags.sizes())).flatten().collect()
}

fn verdict(subject: &str, measured: Option<f64>, target: Bound) -> Option<Verdict> {
    let measured = measured?;
    let is_met = match target {
        Bound::AtLeast(least) => measured >= least,
        Bound::AtMost(most) => measured <= most,
    };
    Some(Verdict { subject: subject.to_owned(), measured, target, is_met })
}

fn ratio(above: Option<f64>, below: Option<f64>) -> Option<f64> {
    Some(above? / below?)
}

fn against_rival(figures: &[Figure]) -> Vec<Option<Verdict>> {
    let ours = |work| find(figures, work, DRIVER);
    let speeds = TIMES_FASTER.map(|(work, times)| {
        let measured = ours(work)?.times_faster_than(find(figures, work, RIVAL)?);
        verdict(&format!("{work}: times faster than {RIVAL}"), Some(measured), Bound::AtLeast(times))
    });
    let operations = ours("create").map(|figure| figure.osd_operations);
    let peak = |contender| find(figures, "create-burst", contender)?.peak_mib;
    let share = ratio(peak(DRIVER), peak(RIVAL));
    let others = [
        verdict("create: OSD operations", operations, Bound::AtMost(12.0)),
        verdict("create-burst: peak memory, MiB", peak(DRIVER), Bound::AtMost(64.0)),
        verdict(&format!("create-burst: peak memory over {RIVAL}'s"), share, Bound::AtMost(0.5)),
        ours("stage-burst").and_then(|burst| {
            let succeeded = (burst.calls - burst.failures.len()) as f64;
            verdict("stage-burst: stagings that succeed", Some(succeeded), Bound::AtLeast(burst.calls as f64))
        }),
    ];
    speeds.into_iter().chain(others).collect()
}

fn across_sizes(figures: &[Figure], [few, many]: [usize; 2]) -> Vec<Option<Verdict>> {
    let at = |work, volumes| find(figures, work, &scale::contender_name(volumes));
    let median = |work, volumes| at(work, volumes).map(|figure| figure.median_ms);
    let peak = |work, volumes| at(work, volumes)?.peak_mib;
    let sizes = format!("at {many} volumes over that at {few}");
    let growth =
        |work, bound| verdict(&format!("{work}: median {sizes}"), ratio(median(work, many), median(work, few)), bound);
    let memory =
        |work| verdict(&format!("{work}: peak memory {sizes}"), ratio(peak(work, many), peak(work, few)), FLAT);
    let lead = ratio(median("scale-rbd-ls", many), median("scale-list", many));
    vec![
        growth("scale-create", FLAT),
        growth("scale-delete", FLAT),
        growth("scale-stage", FLAT),
        memory("scale-create"),
        memory("scale-list"),
        growth("scale-list", Bound::AtMost(many as f64 / few as f64)),
        verdict("scale-list: times faster than `rbd ls -l`", lead, Bound::AtLeast(3.0)),
    ]
}
