//! Measures the CPU time and the memory of a process.

use std::fs;
use std::io;

use serde::{Deserialize, Serialize};

use crate::Result;

/// The unit of the CPU times in /proc/PID/stat, on every architecture that Ceph runs on.
const TICK_MS: f64 = 10.0;
const CEPH_THREADS: [&str; 11] = [
    "admin_socket",
    "ceph_timer",
    "fn_",
    "io_context_pool",
    "log",
    "ms_",
    "msgr-",
    "safe_timer",
    "service",
    "taskfin",
    "tp_",
];

#[derive(Clone, Copy)]
pub struct Process(pub i32);

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Usage {
    pub cpu_ms: f64,
    pub peak_mib: f64,
    /// The number of threads at the end of the run, not counting the threads of librados.
    pub threads: usize,
}

pub struct Watch {
    process: Process,
    cpu_ms_before: f64,
}

impl Process {
    pub fn watch(self) -> Result<Watch> {
        // This write resets the process's peak memory to what is resident now.
        fs::write(format!("/proc/{}/clear_refs", self.0), "5")
            .map_err(|error| format!("cannot reset the peak memory of process {}: {error}", self.0))?;
        Ok(Watch { process: self, cpu_ms_before: self.cpu_ms()? })
    }

    fn cpu_ms(self) -> Result<f64> {
        Ok(self.own_cpu_ms()? + self.children_cpu_ms()?)
    }

    #[allow(unsafe_code, reason = "/proc counts in ticks, which are longer than a call")]
    fn own_cpu_ms(self) -> Result<f64> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call only writes to the variable that it is given.
        if unsafe { libc::clock_getcpuclockid(self.0, &mut clock) != 0 || libc::clock_gettime(clock, &mut time) != 0 } {
            return Err(format!("cannot read the CPU time of process {}", self.0).into());
        }
        Ok(time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6)
    }

    fn children_cpu_ms(self) -> Result<f64> {
        let stat = self.read("stat")?;
        let (_, after_name) = stat.rsplit_once(')').ok_or("a process has no name")?;
        let user_and_system = after_name.split_whitespace().skip(13).take(2);
        user_and_system.map(|ticks| Ok(ticks.parse::<f64>()? * TICK_MS)).sum()
    }

    fn peak_mib(self) -> Result<f64> {
        let status = self.read("status")?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        Ok(kib.ok_or("the process has ended")?.parse::<f64>()? / 1024.0)
    }

    fn own_threads(self) -> Result<usize> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.0))?;
        let names = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
        Ok(names.filter(|name| !CEPH_THREADS.iter().any(|start| name.starts_with(start))).count())
    }

    fn read(self, file: &str) -> io::Result<String> {
        fs::read_to_string(format!("/proc/{}/{file}", self.0))
    }
}

impl Watch {
    pub fn usage(self) -> Result<Usage> {
        Ok(Usage {
            cpu_ms: self.process.cpu_ms()? - self.cpu_ms_before,
            peak_mib: self.process.peak_mib()?,
            threads: self.process.own_threads()?,
        })
    }
}
