//! Runs helper programs and finds the daemons that they leave.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};

use super::sys;
use crate::error::{Context, Result, bail, ensure};

/// How much of a program's last output goes into an error.
const OUTPUT_BYTES: u64 = 1500;

pub struct Program {
    name: &'static str,
    command: Command,
    /// Kept open for as long as the program runs.
    secrets: Vec<File>,
    output_bytes: u64,
    logs_output: bool,
}

pub struct Finished {
    pub status: ExitStatus,
    pub output: String,
}

impl Program {
    pub fn new(name: &'static str) -> Self {
        Self::of(name, Command::new(name))
    }

    /// This very program, even if its file has been replaced, under another name.
    pub fn own_as(name: &'static str) -> Self {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(name);
        for variable in crate::fail_point::variables() {
            command.env_remove(variable);
        }
        Self::of(name, command)
    }

    fn of(name: &'static str, mut command: Command) -> Self {
        command.stdin(Stdio::null()).env("LC_ALL", "C").env_remove("CEPH_ARGS");
        sys::die_with_this_thread(&mut command);
        Self { name, command, secrets: Vec::new(), output_bytes: OUTPUT_BYTES, logs_output: false }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// For a program that is run for what it prints.
    pub fn with_whole_output(self) -> Self {
        Self { output_bytes: u64::MAX, ..self }
    }

    /// Puts every line that the program prints into the driver's log, whether or not the program succeeds.
    pub fn logging_output(self) -> Self {
        Self { logs_output: true, ..self }
    }

    /// Offers `secret` as a file in memory, which the program opens as `/proc/self/fd/0`.
    pub fn secret_input(mut self, secret: &[u8]) -> Result<Self> {
        self.command.stdin(secret_file(secret)?);
        Ok(self)
    }

    /// Adds the path of another such file, which only this process holds.
    pub fn secret_argument(self, secret: &[u8]) -> Result<Self> {
        self.file_argument(&secret_file(secret)?)
    }

    /// The same, for a file that the caller will read afterwards.
    pub fn file_argument(mut self, file: &File) -> Result<Self> {
        let own = fs::canonicalize("/proc/self").context("find this process in /proc")?;
        let file = file.try_clone().context("hold a file in memory")?;
        self.command.arg(own.join(format!("fd/{}", file.as_raw_fd())));
        self.secrets.push(file);
        Ok(self)
    }

    pub fn finish(mut self) -> Result<Finished> {
        crate::fail_point::entering(format_args!("run {:?}", self.command));
        // Not a pipe: a daemon would hold that open, or die of it when the driver restarts.
        let outcome = memory_file().and_then(|mut log| {
            let status = self.command.stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
            crate::fail_point::passed();
            if self.logs_output {
                log_lines(self.name, &mut log)?;
            }
            log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(self.output_bytes)))?;
            let mut bytes = Vec::new();
            log.read_to_end(&mut bytes)?;
            let output = String::from_utf8_lossy(&bytes).split_whitespace().collect::<Vec<_>>().join(" ");
            Ok(Finished { status, output })
        });
        if outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound) {
            bail!(Precondition, "the program {} is not installed where the driver runs", self.name);
        }
        outcome.context(format_args!("run {}", self.name))
    }

    pub fn run(self) -> Result<String> {
        let name = self.name;
        let Finished { status, output } = self.finish()?;
        ensure!(status.success(), Internal, "{name} failed ({status}): {output}");
        Ok(output)
    }
}

fn log_lines(program: &str, output: &mut File) -> io::Result<()> {
    output.rewind()?;
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).replace(char::is_control, " ");
        if !line.trim().is_empty() {
            tracing::warn!("{program}: {}", line.trim());
        }
    }
    Ok(())
}

pub fn secret_file(secret: &[u8]) -> Result<File> {
    memory_file().and_then(|mut file| file.write_all(secret).map(|()| file)).context("hold a key in memory")
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("rbd-csi", MemfdFlags::CLOEXEC)?.into())
}

/// Empty for a process that has ended.
pub fn arguments_of(pid: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
}

fn processes() -> Result<impl Iterator<Item = (i32, Vec<String>)>> {
    let names = fs::read_dir("/proc")
        .context("list the processes")?
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter_map(|name| Some((name.parse().ok()?, arguments_of(&name)))))
}

/// The arguments of every process.
pub fn all_arguments() -> Result<impl Iterator<Item = String>> {
    Ok(processes()?.flat_map(|(_, arguments)| arguments))
}

pub fn kill_all_with(argument: &str) -> Result<()> {
    let found = processes()?.filter(|(_, arguments)| arguments.iter().any(|found| found == argument));
    found
        .filter_map(|(pid, _)| Pid::from_raw(pid))
        .try_for_each(|pid| kill_process(pid, Signal::KILL))
        .context("end a daemon")
}

pub fn is_running_with(argument: &str) -> Result<bool> {
    Ok(all_arguments()?.any(|found| found == argument))
}

pub fn is_installed(name: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|directory| directory.join(name).is_file())
}
