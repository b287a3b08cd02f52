//! Reads the OSD's counters and its history of operations through the admin socket, which does not count as an
//! operation.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::Result;

const QUIET: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(60);
/// How long to wait for finished operations to appear in the history. An OSD thread adds them in batches, and sleeps
/// between the batches.
const HISTORY_DELAY: Duration = Duration::from_millis(400);

pub struct Osd {
    pub socket: PathBuf,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Operations {
    /// The operations that have succeeded. Ceph's statistics count only these.
    pub succeeded: u64,
    /// All operations, including those that ended in an error, such as the removal of an object that was never written.
    pub received: u64,
    pub bytes_written: u64,
}

impl Operations {
    pub fn without(self, other: Self) -> Self {
        Self {
            succeeded: self.succeeded.saturating_sub(other.succeeded),
            received: self.received.saturating_sub(other.received),
            bytes_written: self.bytes_written.saturating_sub(other.bytes_written),
        }
    }
}

impl Osd {
    pub fn ask(&self, command: &Value) -> Result<Value> {
        let mut stream = UnixStream::connect(&self.socket).map_err(|error| format!("the OSD's socket: {error}"))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(format!("{command}\0").as_bytes())?;
        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let mut reply = vec![0; u32::from_be_bytes(length).try_into()?];
        stream.read_exact(&mut reply)?;
        serde_json::from_slice(&reply)
            .map_err(|_| format!("the OSD answers {command} with {}", String::from_utf8_lossy(&reply)).into())
    }

    /// Waits until the OSD receives no more operations, and returns its counters.
    pub fn settled_operations(&self) -> Result<Operations> {
        let (start, mut last) = (Instant::now(), self.operations()?);
        while start.elapsed() < TIMEOUT {
            sleep(QUIET);
            let now = self.operations()?;
            if now == last {
                return Ok(now);
            }
            last = now;
        }
        Err("the OSD does not come to rest".into())
    }

    fn operations(&self) -> Result<Operations> {
        let counters = self.ask(&json!({"prefix": "perf dump", "logger": "osd"}))?;
        let count = |path| counters.pointer(path).and_then(Value::as_u64).ok_or(format!("the OSD has no {path}"));
        Ok(Operations {
            succeeded: count("/osd/op")?,
            received: count("/osd/op_before_queue_op_lat/avgcount")?,
            bytes_written: count("/osd/op_in_bytes")?,
        })
    }

    pub fn start_history(&self) -> Result<()> {
        let keep = |size: &str| self.ask(&json!({"prefix": "config set", "var": "osd_op_history_size", "val": [size]}));
        keep("0")?;
        // Reading the history makes the OSD drop the entries that exceed the new size.
        self.finished_operations()?;
        keep("100000").map(drop)
    }

    /// Returns a line for each operation since `start_history`, except for the operations of `ignored_client`.
    pub fn history(&self, ignored_client: u64) -> Result<Vec<String>> {
        let ignored = format!("(client.{ignored_client}.");
        let describe = |operation: &Value| {
            let description = operation["description"].as_str().filter(|text| !text.contains(&ignored))?;
            let (head, steps) = description.strip_prefix("osd_op(")?.split_once(" [")?;
            let (client, object) = (head.split(':').next()?, head.rsplit(':').nth(1)?);
            let steps = steps.split_once("] snapc")?.0;
            let time = operation["initiated_at"].as_str()?.split(['T', '+']).nth(1)?;
            let milliseconds = operation["duration"].as_f64()? * 1e3;
            Some(format!("{time} {milliseconds:6.2} ms  {client}  {object}  [{steps}]"))
        };
        let mut lines: Vec<String> = self.finished_operations()?.iter().filter_map(describe).collect();
        lines.sort();
        Ok(lines)
    }

    fn finished_operations(&self) -> Result<Vec<Value>> {
        sleep(HISTORY_DELAY);
        Ok(serde_json::from_value(self.ask(&json!({"prefix": "dump_historic_ops"}))?["ops"].take())?)
    }
}
