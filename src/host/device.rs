//! A block device, as sysfs shows it. Only [`Device::partitions`] returns devices that are not whole disks.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Dev, major, makedev, minor};

use super::kernel::Version;
use super::sys;
use crate::error::{Context, Error, Result, ensure, error};
use crate::progress::poll;

const SECTOR_BYTES: u64 = 512;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Device {
    name: String,
    number: Dev,
}

/// What a device has carried.
pub struct Traffic {
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
    /// Summed over the requests.
    pub read_time: Duration,
    pub write_time: Duration,
}

impl Device {
    pub fn named(name: &str) -> Result<Option<Self>> {
        let number = read_attribute(Path::new("/sys/block").join(name).join("dev"))?;
        Ok(number.as_deref().and_then(parse_number).map(|number| Self { name: name.to_owned(), number }))
    }

    pub fn numbered(number: Dev) -> Result<Option<Self>> {
        let link = format!("/sys/dev/block/{}:{}", major(number), minor(number));
        let target = if_present(fs::read_link(&link)).context(format_args!("read {link}"))?;
        let name = target.as_deref().and_then(Path::file_name).and_then(|name| name.to_str());
        name.map_or(Ok(None), Self::named)
    }

    pub fn all() -> Result<Vec<Self>> {
        let entries =
            fs::read_dir("/sys/block").and_then(Iterator::collect::<io::Result<Vec<_>>>).context("list /sys/block")?;
        entries.iter().filter_map(|entry| Self::named(&entry.file_name().to_string_lossy()).transpose()).collect()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn number(&self) -> Dev {
        self.number
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }

    /// `None` if the device has no such attribute, or has gone.
    pub fn attribute(&self, name: &str) -> Result<Option<String>> {
        read_attribute(self.sysfs_path().join(name))
    }

    pub fn sysfs_path(&self) -> PathBuf {
        Path::new("/sys/class/block").join(&self.name)
    }

    pub fn partitions(&self) -> Result<Vec<Self>> {
        let mut partitions = Self::listed_in(&self.sysfs_path())?;
        partitions.retain(|entry| entry.name.starts_with(&self.name));
        Ok(partitions)
    }

    /// The devices that the kernel has stacked on this device, such as those of device-mapper and md.
    pub fn holders(&self) -> Result<Vec<Self>> {
        Self::listed_in(&self.sysfs_path().join("holders"))
    }

    /// The devices that this device is stacked on.
    pub fn lower_devices(&self) -> Result<Vec<Self>> {
        Self::listed_in(&self.sysfs_path().join("slaves"))
    }

    fn listed_in(directory: &Path) -> Result<Vec<Self>> {
        let mut devices = Vec::new();
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let number = read_attribute(Path::new("/sys/class/block").join(&name).join("dev"))?;
            if let Some(number) = number.as_deref().and_then(parse_number) {
                devices.push(Self { name, number });
            }
        }
        Ok(devices)
    }

    pub fn size(&self) -> Result<u64> {
        let sectors = self.attribute("size")?.and_then(|text| text.parse::<u64>().ok());
        sectors.map(|sectors| sectors.saturating_mul(SECTOR_BYTES)).ok_or_else(|| error!(Internal, "{self} has gone"))
    }

    /// `None` if the device has gone.
    pub fn traffic(&self) -> Result<Option<Traffic>> {
        let line = self.attribute("stat")?.unwrap_or_default();
        let fields: Vec<u64> = line.split_whitespace().map_while(|field| field.parse().ok()).collect();
        let [reads, _, read, read_time, writes, _, written, write_time, ..] = fields[..] else { return Ok(None) };
        let [read_bytes, written_bytes] = [read, written].map(|sectors| sectors.saturating_mul(SECTOR_BYTES));
        let [read_time, write_time] = [read_time, write_time].map(Duration::from_millis);
        Ok(Some(Traffic { reads, read_bytes, writes, written_bytes, read_time, write_time }))
    }

    pub fn is_read_only(&self) -> Result<bool> {
        Ok(self.attribute("ro")?.as_deref() == Some("1"))
    }

    /// Whether the device is read-only just because somebody has run `blockdev --setro`. Before Linux 5.12 the kernel
    /// does not keep that flag apart from the mode of the mapping, and the answer is false.
    pub fn has_read_only_flag(&self) -> Result<bool> {
        // The kernel shows only the sum of the two, so the flag has to be cleared for a moment.
        let was_set = self.clear_read_only_flag()?;
        if was_set {
            sys::set_read_only_flag(&self.open()?, true).context(format_args!("make {self} read-only again"))?;
        }
        Ok(was_set)
    }

    /// Undoes `blockdev --setro`, which a loop or nbd device would keep for the next volume. A device that was mapped
    /// read-only stays so. Returns whether the device has become writable.
    pub fn clear_read_only_flag(&self) -> Result<bool> {
        if !self.is_read_only()? || Version::running() < Version(5, 12) {
            return Ok(false);
        }
        sys::set_read_only_flag(&self.open()?, false).context(format_args!("clear the read-only flag of {self}"))?;
        Ok(!self.is_read_only()?)
    }

    /// Waits until the node in `/dev` is this very device.
    pub fn await_node(&self) -> Result<()> {
        let is_right = |node: fs::Metadata| node.file_type().is_block_device() && node.rdev() == self.number;
        let found = poll(Duration::from_secs(5), || {
            Ok::<_, Error>(fs::metadata(self.path()).is_ok_and(is_right).then_some(()))
        })?;
        ensure!(
            found.is_some(),
            Unavailable,
            "{self} is missing or is another device; the driver needs the host's /dev"
        );
        Ok(())
    }

    pub fn open(&self) -> Result<File> {
        File::open(self.path()).context(format_args!("open {self}"))
    }

    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.open()?.read_exact_at(&mut bytes, offset).context(format_args!("read {self}"))?;
        Ok(bytes)
    }

    /// Returns when the bytes are on the storage.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = OpenOptions::new().write(true).open(self.path()).context(format_args!("open {self}"))?;
        file.write_all_at(bytes, offset).context(format_args!("write to {self}"))?;
        file.sync_all().context(format_args!("flush {self}"))
    }

    /// Reads the first sector past the page cache, which shows whether the storage answers.
    pub fn read_uncached(&self) -> Result<()> {
        self.read_start_uncached(4096).map(drop)
    }

    /// Sees what another node has written. `length` is a multiple of 4096; a smaller device gives less.
    pub fn read_start_uncached(&self, length: usize) -> Result<Vec<u8>> {
        const ALIGNMENT: usize = 4096;
        let mut buffer = vec![0; length + ALIGNMENT];
        let aligned = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let aligned = &mut buffer[aligned..][..length];
        let file = OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(self.path());
        let count = file.and_then(|file| file.read_at(aligned, 0)).context(format_args!("read {self}"))?;
        Ok(aligned[..count].to_vec())
    }

    /// Past the page cache, which would read what is not valid yet.
    pub fn fill_with_zeros(&self) -> Result<()> {
        const ALIGNMENT: usize = 4096;
        const STEP: usize = 4 << 20;
        let (buffer, size) = (vec![0; STEP + ALIGNMENT], self.size()?);
        let zeros = &buffer[buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT..][..STEP];
        let fill = |file: File| {
            let write = |offset: u64| file.write_all_at(&zeros[..(size - offset).min(STEP as u64) as usize], offset);
            (0..size).step_by(STEP).try_for_each(write).and_then(|()| file.sync_all())
        };
        let file = OpenOptions::new().write(true).custom_flags(libc::O_DIRECT).open(self.path());
        file.and_then(fill).context(format_args!("write to {self}"))
    }

    /// Whether a filesystem or another driver holds it, in any mount namespace.
    pub fn is_claimed(&self) -> bool {
        let claim = OpenOptions::new().read(true).custom_flags(libc::O_EXCL).open(self.path());
        claim.is_err_and(|cause| cause.kind() == ErrorKind::ResourceBusy)
    }

    pub fn flush(&self) -> Result<()> {
        self.open()?.sync_all().context(format_args!("flush {self}"))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/dev/{}", self.name)
    }
}

/// From `major:minor`.
pub fn parse_number(text: &str) -> Option<Dev> {
    let (major, minor) = text.split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}

pub fn read_attribute(path: impl AsRef<Path>) -> Result<Option<String>> {
    let path = path.as_ref();
    let bytes = if_present(fs::read(path)).context(format_args!("read {}", path.display()))?;
    Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned()))
}

/// sysfs answers ENODEV for what is removed during the read.
fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => Ok(None),
        other => other.map(Some),
    }
}
