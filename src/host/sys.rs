//! The few system calls that rustix has no safe form of.
#![allow(unsafe_code, reason = "this is the binding layer")]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use linux_raw_sys::loop_device::{
    LOOP_CLR_FD, LOOP_CTL_GET_FREE, LOOP_SET_BLOCK_SIZE, LOOP_SET_CAPACITY, LOOP_SET_DIRECT_IO, LOOP_SET_FD,
};
use rustix::process::{Signal, set_parent_process_death_signal};

/// Loop device requests that pass no pointer.
pub enum LoopRequest<'a> {
    FindFree,
    Attach(&'a File),
    BlockSize(u16),
    BypassCache,
    Resize,
    Detach,
}

pub fn loop_ioctl(device: &File, request: LoopRequest<'_>) -> io::Result<u32> {
    let (code, argument) = match request {
        LoopRequest::FindFree => (LOOP_CTL_GET_FREE, 0),
        LoopRequest::Attach(backing) => (LOOP_SET_FD, backing.as_raw_fd()),
        LoopRequest::BlockSize(bytes) => (LOOP_SET_BLOCK_SIZE, bytes.into()),
        LoopRequest::BypassCache => (LOOP_SET_DIRECT_IO, 1),
        LoopRequest::Resize => (LOOP_SET_CAPACITY, 0),
        LoopRequest::Detach => (LOOP_CLR_FD, 0),
    };
    // SAFETY: these requests take an integer, so the kernel touches no memory of ours.
    let status = unsafe { libc::ioctl(device.as_raw_fd(), code.into(), libc::c_long::from(argument)) };
    u32::try_from(status).map_err(|_| io::Error::last_os_error())
}

/// Gives the kernel a Ceph key that only this thread can use, and that ends with the thread.
pub fn add_ceph_key(description: &str, key: &[u8]) -> io::Result<()> {
    let description = CString::new(description)?;
    // SAFETY: both strings are terminated, and the key has the length that is passed.
    let serial = unsafe {
        let keyring = libc::c_long::from(libc::KEY_SPEC_THREAD_KEYRING);
        libc::syscall(libc::SYS_add_key, c"ceph".as_ptr(), description.as_ptr(), key.as_ptr(), key.len(), keyring)
    };
    if serial < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Exits without running C++ destructors, which librados's threads may not survive.
pub fn exit_at_once(code: u8) -> ! {
    // SAFETY: it ends the process and touches no memory.
    unsafe { libc::_exit(code.into()) }
}

/// True in the child.
pub fn fork() -> io::Result<bool> {
    if std::fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("a process with several threads cannot fork"));
    }
    // SAFETY: there is no other thread, so the child inherits no lock that is held.
    let pid = unsafe { libc::fork() };
    if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(pid == 0) }
}

/// Keeps a program from working on beside the retry that follows the driver's death. A daemon
/// that it forks lives on.
pub fn die_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// Discards the free blocks of the filesystem that `root` is on.
pub fn trim(root: &File) -> io::Result<()> {
    // Start, length and smallest extent: `struct fstrim_range`.
    let mut range = [0, u64::MAX, 0];
    let request = rustix::ioctl::opcode::read_write::<[u64; 3]>(b'X', 121);
    // SAFETY: the file is open, and FITRIM reads and writes just that struct.
    let status = unsafe { libc::ioctl(root.as_raw_fd(), request.into(), range.as_mut_ptr()) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[derive(Clone, Copy)]
pub enum FscryptRequest {
    SetPolicy,
    GetPolicy,
    AddKey,
    KeyStatus,
}

impl FscryptRequest {
    /// The largest argument: that of `AddKey`, with a key of the greatest size that the kernel takes.
    pub const BYTES: usize = 80 + 64;
}

pub fn fscrypt_ioctl(
    file: &File,
    request: FscryptRequest,
    argument: &mut [u8; FscryptRequest::BYTES],
) -> io::Result<()> {
    use rustix::ioctl::opcode::{read, read_write};
    let code = match request {
        FscryptRequest::SetPolicy => read::<[u8; 12]>(b'f', 19),
        FscryptRequest::GetPolicy => read_write::<[u8; 9]>(b'f', 22),
        FscryptRequest::AddKey => read_write::<[u8; 80]>(b'f', 23),
        FscryptRequest::KeyStatus => read_write::<[u8; 128]>(b'f', 26),
    };
    // SAFETY: the file is open, none of these arguments holds a pointer, and the kernel touches no more than `BYTES` of any.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), code.into(), argument.as_mut_ptr()) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
