//! Wraps the system calls for which rustix has no safe function, and retries system calls on busy devices.
#![allow(unsafe_code, reason = "this is the binding layer")]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use linux_raw_sys::loop_device::{
    LOOP_CLR_FD, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64, LOOP_SET_BLOCK_SIZE, LOOP_SET_CAPACITY, LOOP_SET_DIRECT_IO,
    LOOP_SET_FD, loop_info64,
};
use rustix::fs::Dev;
use rustix::ioctl::opcode;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::progress::poll;

/// Repeats `attempt` while it fails with EBUSY. Returns false if the attempt still fails with EBUSY after `timeout`.
pub fn retry_while_busy(timeout: Duration, mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<bool> {
    let outcome = poll(timeout, || match attempt() {
        Ok(()) => Ok(Some(())),
        Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => Ok(None),
        Err(cause) => Err(cause),
    })?;
    Ok(outcome.is_some())
}

/// Loop device requests that pass no pointer.
pub enum LoopRequest<'a> {
    FindFree,
    Attach(&'a File),
    BlockSize(u16),
    BypassCache,
    Resize,
    Detach,
}

/// Sends the request and returns the kernel's result. For `FindFree`, the result is the number of a free loop device.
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

/// Returns the devices that a loop device depends on: the device that holds the backing file, and the backing file
/// itself if that file is a device.
pub fn loop_backing_devices(device: &File) -> io::Result<[Dev; 2]> {
    // SAFETY: the struct holds only integers, for which zero is valid.
    let mut info: loop_info64 = unsafe { std::mem::zeroed() };
    // SAFETY: the file is open, and the request writes just that struct.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64.into(), &raw mut info) })?;
    Ok([info.lo_device, info.lo_rdevice])
}

/// Thaws the filesystem that `root` is on. Fails with EINVAL if the filesystem is not frozen.
pub fn thaw(root: &File) -> io::Result<()> {
    let request = opcode::read_write::<libc::c_int>(b'X', 120);
    // SAFETY: the file is open, and FITHAW ignores its argument.
    checked(unsafe { libc::ioctl(root.as_raw_fd(), request.into(), 0) })
}

/// Sets or clears the flag of `blockdev --setro`.
pub fn set_read_only_flag(device: &File, is_set: bool) -> io::Result<()> {
    let value = libc::c_int::from(is_set);
    // SAFETY: the file is open, and BLKROSET reads just that integer.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), opcode::none(0x12, 93).into(), &raw const value) })
}

/// Makes the kernel forget a partition. The partition table on the disk stays as it is.
pub fn forget_partition(disk: &File, number: libc::c_int) -> io::Result<()> {
    /// `struct blkpg_partition`.
    #[repr(C)]
    struct Partition {
        start_and_length: [i64; 2],
        number: libc::c_int,
        names: [u8; 128],
    }
    /// `struct blkpg_ioctl_arg`.
    #[repr(C)]
    struct Argument {
        operation: libc::c_int,
        flags: libc::c_int,
        length: libc::c_int,
        partition: *const Partition,
    }
    const DELETE: libc::c_int = 2;
    let partition = Partition { start_and_length: [0; 2], number, names: [0; 128] };
    let length = size_of::<Partition>() as libc::c_int;
    let argument = Argument { operation: DELETE, flags: 0, length, partition: &raw const partition };
    // SAFETY: the file is open, and BLKPG only reads the two structs, which outlive the call.
    checked(unsafe { libc::ioctl(disk.as_raw_fd(), opcode::none(0x12, 105).into(), &raw const argument) })
}

#[derive(Clone, Copy)]
pub enum DeviceMapperRequest {
    Remove,
    Resume,
}

/// Removes or resumes a device-mapper device. `control` is the open file `/dev/mapper/control`.
pub fn device_mapper_ioctl(control: &File, request: DeviceMapperRequest, device: Dev) -> io::Result<()> {
    /// `struct dm_ioctl`.
    #[repr(C)]
    struct DeviceMapperHeader {
        version: [u32; 3],
        size: u32,
        counts_and_flags: [u32; 6],
        device: u64,
        name_and_uuid: [u8; 264],
    }
    let number = match request {
        DeviceMapperRequest::Remove => 4,
        // DM_DEV_SUSPEND resumes the device when no flag is set.
        DeviceMapperRequest::Resume => 6,
    };
    let size = size_of::<DeviceMapperHeader>() as u32;
    let mut header =
        DeviceMapperHeader { version: [4, 0, 0], size, counts_and_flags: [0; 6], device, name_and_uuid: [0; 264] };
    let code = opcode::read_write::<DeviceMapperHeader>(0xfd, number);
    // SAFETY: the file is open, and the kernel touches no more than the size that the header gives.
    checked(unsafe { libc::ioctl(control.as_raw_fd(), code.into(), &raw mut header) })
}

/// Turns off swap on a file or device. Fails with EINVAL if the file or device is not in use as swap.
pub fn swap_off(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the string is terminated.
    checked(unsafe { libc::swapoff(path.as_ptr()) })
}

fn checked(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Adds a Ceph key to this thread's kernel keyring. Only this thread can use the key, and the kernel drops the key when
/// the thread ends.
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

/// Forks the process. Returns true in the child and false in the parent.
pub fn fork() -> io::Result<bool> {
    if std::fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("a process with several threads cannot fork"));
    }
    // SAFETY: there is no other thread, so the child inherits no lock that is held.
    let pid = unsafe { libc::fork() };
    if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(pid == 0) }
}

/// Makes the kernel kill the command's process when the calling thread ends. Otherwise a program could survive the
/// driver, and run at the same time as the retry of its request. A daemon that the program forks is not killed.
pub fn die_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// Discards the free blocks of the filesystem that `root` is on.
pub fn trim(root: &File) -> io::Result<()> {
    // This array is a `struct fstrim_range`: the start, the length and the smallest extent.
    let mut range = [0, u64::MAX, 0];
    let request = rustix::ioctl::opcode::read_write::<[u64; 3]>(b'X', 121);
    // SAFETY: the file is open, and FITRIM reads and writes just that struct.
    let status = unsafe { libc::ioctl(root.as_raw_fd(), request.into(), range.as_mut_ptr()) };
    checked(status)
}

#[derive(Clone, Copy)]
pub enum FscryptRequest {
    SetPolicy,
    GetPolicy,
    AddKey,
    KeyStatus,
}

impl FscryptRequest {
    /// The size of the largest argument, which is the argument of `AddKey` with the longest key that the kernel
    /// accepts.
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
    // SAFETY: the file is open, none of these arguments holds a pointer, and the kernel touches no more than `BYTES` of
    // any.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), code.into(), argument.as_mut_ptr()) };
    checked(status)
}
