//! Helpers for the tests: Ceph clusters, driver processes, requests, retries and test data.

pub mod addons;
mod api_server;
mod ceph;
mod ceph_csi;
pub mod clouds;
mod commands;
mod driver;
mod key_servers;
mod lab;
pub mod luks;
pub mod pauses;
pub mod random_writes;
mod releases;
mod requests;
mod sites;
mod skips;
mod snapshots;
mod trial;
mod vault;

pub mod csi {
    #![allow(dead_code, clippy::all, reason = "generated from proto/")]
    tonic::include_proto!("csi.v1");
}

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

pub use addons::ReplicationTarget;
pub use api_server::ApiServer;
pub use ceph::{Cluster, ceph_has_new_keys};
pub use ceph_csi::{CephCsi, Made};
pub use commands::Running;
pub use csi::volume_capability::access_mode::Mode;
pub use driver::{Call, Driver};
pub use key_servers::{KeyServers, PROVIDERS};
pub use lab::{Lab, PASSPHRASE, Spot, encrypted, entry};
pub use releases::Release;
pub use requests::*;
pub use sites::Sites;
pub use skips::{optional_path, path_or_skip, skip, skip_part};
pub use snapshots::*;
pub use tonic::Code;
pub use trial::Trial;
pub use vault::Vault;

pub const MIB: i64 = 1 << 20;
pub const GIB: i64 = 1 << 30;

/// The result of a gRPC call.
pub type Answer<T> = Result<T, tonic::Status>;

/// Asserts that the call has failed with this status code, and with a message that contains `words`.
#[track_caller]
pub fn assert_refused<T>(answer: Answer<T>, code: Code, words: &str) {
    let Err(status) = answer else { panic!("succeeded; expected {code:?} with {words:?}") };
    assert!(
        status.code() == code && status.message().contains(words),
        "expected {code:?} with {words:?}, got {status}"
    );
}

/// How long a test waits for a condition. The timeout is only there to end a test that is failing.
const TIMEOUT: Duration = Duration::from_secs(150);

/// Waits for something that happens in the background.
#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    wait_until(TIMEOUT, what, holds);
}

#[track_caller]
fn wait_until(timeout: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < timeout, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// The status codes that tell an orchestrator to retry the call later.
pub const RETRYABLE_CODES: [Code; 2] = [Code::Aborted, Code::Unavailable];

/// Repeats a call for as long as it fails with one of [`RETRYABLE_CODES`]. Any other error fails the test.
#[track_caller]
pub fn retry<T>(call: impl FnMut() -> Answer<T>) -> T {
    retry_also_on(&[], call)
}

/// Repeats a call for as long as it fails with one of [`RETRYABLE_CODES`] or one of `codes`.
#[track_caller]
pub fn retry_also_on<T>(codes: &[Code], call: impl FnMut() -> Answer<T>) -> T {
    retry_for(TIMEOUT, codes, call)
}

#[track_caller]
pub fn retry_for<T>(timeout: Duration, also_on: &[Code], mut call: impl FnMut() -> Answer<T>) -> T {
    let mut answer = None;
    wait_until(timeout, "a retried call succeeds", || {
        let is_retryable =
            |status: &tonic::Status| RETRYABLE_CODES.iter().chain(also_on).any(|code| status.code() == *code);
        match call() {
            Err(status) if is_retryable(&status) => println!("retrying after {status}"),
            last => answer = Some(last),
        }
        answer.is_some()
    });
    answer.unwrap().expect("a retried call has answered with a code that the test does not accept")
}

/// Runs `work` in `count` threads, each with its own index, and returns the results in the order of the indexes.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

#[track_caller]
pub fn shell(script: &str) -> String {
    output_of(Command::new("bash").args(["-eo", "pipefail", "-c", script]))
}

/// Returns 256 KiB of test data. Each seed gives different data, and no seed gives only zeros.
pub fn pattern(seed: u8) -> Vec<u8> {
    const LENGTH: usize = 256 * 1024;
    let period: Vec<u8> = (0..251).map(|byte| byte ^ seed).collect();
    period.repeat(LENGTH.div_ceil(period.len()))[..LENGTH].to_vec()
}

pub fn write_file(path: impl AsRef<Path>, seed: u8) {
    let mut file = File::create(path).unwrap();
    file.write_all(&pattern(seed)).unwrap();
    file.sync_all().unwrap();
}

#[track_caller]
pub fn assert_file(path: impl AsRef<Path>, seed: u8) {
    assert!(fs::read(&path).unwrap() == pattern(seed), "{} has other contents", path.as_ref().display());
}

pub fn write_device(path: impl AsRef<Path>, offset: i64, bytes: &[u8]) -> std::io::Result<()> {
    let device = File::options().write(true).open(path)?;
    device.write_all_at(bytes, offset as u64)?;
    device.sync_all()
}

/// Reads with `O_DIRECT`, which bypasses the page cache, as every program that shares a disk must do.
pub fn read_device(path: impl AsRef<Path>, offset: i64, length: usize) -> Vec<u8> {
    let mut buffer = vec![0; length + 4096];
    let start = buffer.as_ptr().align_offset(4096);
    let aligned = &mut buffer[start..][..length];
    let device = File::options().read(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
    device.read_exact_at(aligned, offset as u64).unwrap();
    aligned.to_vec()
}

/// Returns one column of `findmnt` for the mount at `path`.
pub fn mount_column(path: &Path, column: &str) -> String {
    output_of(Command::new("findmnt").args(["--noheadings", "--output", column, "--mountpoint"]).arg(path))
}

/// Prints a line directly to standard error, so that the test harness does not hide it when the test passes.
pub fn announce(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Returns whether the test is running in the virtual machine.
pub fn in_guest() -> bool {
    Path::new("/run/job/script").exists()
}

pub fn kernel_is_before(major: u32, minor: u32) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split(['.', '-', '+']).take(2).map(|part| part.parse::<u32>().unwrap()).lt([major, minor])
}

/// Returns the whole HTTP reply, or an empty string if no server is listening yet.
pub fn http_get(address: &str, path: &str) -> String {
    let Ok(mut stream) = std::net::TcpStream::connect(address) else { return String::new() };
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()
}

/// Returns how often to repeat a slow scenario: `thorough` with `scripts/test --thorough`, and otherwise `usual`.
pub fn rounds(usual: usize, thorough: usize) -> usize {
    if std::env::var("THOROUGH").is_ok_and(|value| value == "true") { thorough } else { usual }
}
