//! Describes the hardware and the software that the figures were measured on.

use std::fs;
use std::time::SystemTime;

use serde_json::json;

use crate::Result;
use crate::contender::Strings;
use crate::flags::Flags;
use crate::osd::Osd;

pub fn describe(flags: &Flags, osd: &Osd) -> Result<Strings> {
    let processor = field("/proc/cpuinfo", "model name")?.unwrap_or_else(|| std::env::consts::ARCH.to_owned());
    let memory = field("/proc/meminfo", "MemTotal")?.ok_or("/proc/meminfo has no total")?;
    let gib = memory.trim_end_matches(" kB").parse::<f64>()? / f64::from(1 << 20);
    let cores = std::thread::available_parallelism()?;

    let version = osd.ask(&json!({"prefix": "version"}))?;
    let store = osd.ask(&json!({"prefix": "config get", "var": "osd_objectstore"}))?;
    let ceph = version["version"].as_str().zip(store["osd_objectstore"].as_str());
    let (version, store) = ceph.ok_or("the OSD does not tell its version and its store")?;

    let interval = osd.ask(&json!({"prefix": "config get", "var": "paxos_propose_interval"}))?;
    let interval: f64 =
        interval["paxos_propose_interval"].as_str().ok_or("the OSD does not tell its config")?.parse()?;

    let facts = [
        ("Date", humantime::format_rfc3339_seconds(SystemTime::now()).to_string()),
        ("Hardware", format!("{cores} cores of {processor}, {gib:.0} GiB")),
        ("Linux", fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned()),
        ("Ceph", format!("{version}, one OSD on {store}, a proposal of the monitor every {interval} s")),
        ("Rounds", format!("{}{}", flags.rounds(), if flags.quick { ", quick" } else { "" })),
    ];
    Ok(facts.into_iter().map(|(label, text)| (label.to_owned(), text)).chain(flags.note.clone()).collect())
}

fn field(file: &str, name: &str) -> Result<Option<String>> {
    let text = fs::read_to_string(file)?;
    Ok(text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned())))
}
