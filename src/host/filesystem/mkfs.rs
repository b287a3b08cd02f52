//! Making a filesystem. Whether that is allowed is decided above this layer.

use super::{Filesystem, baseline};
use crate::error::{Kind, Result, bail, ensure};
use crate::fail_point;
use crate::host::Device;
use crate::host::kernel::Version;
use crate::host::program::Program;
use crate::progress::step;

const EXT4_DEFAULTS: [&str; 2] = ["-m0", "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1"];
/// Spares the kernel writing zeros over the inode tables and the journal.
const EXT4_DEFAULTS_ON_ZEROS: [&str; 2] = ["-m0", "-Enodiscard,assume_storage_prezeroed=1"];

/// The words of the `mkfsOptions` parameter. If there are any, they replace the defaults, and change the baseline.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct MkfsOptions(Vec<String>);

impl MkfsOptions {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(!text.contains(['/', '\0']), Invalid, "mkfsOptions must not name a file or a device");
        Ok(Self(text.split_whitespace().map(str::to_owned).collect()))
    }

    /// With what fscrypt needs.
    pub fn encryptable(&self) -> Self {
        let defaults = EXT4_DEFAULTS.iter().filter(|_| self.0.is_empty()).map(ToString::to_string);
        Self(defaults.chain(self.0.iter().cloned()).chain(["-Oencrypt".to_owned()]).collect())
    }

    /// Admits only options that shape the new filesystem: none that reads or writes anything
    /// else, makes no filesystem, or takes the place of the device.
    pub fn check(&self, filesystem: Filesystem) -> Result<()> {
        let (switches, with_value) = match filesystem {
            Filesystem::Ext4 | Filesystem::Ext3 => ("DFjqv", "bCeEgGiIJLmNoOTU"),
            Filesystem::Xfs => ("fKq", "bdilLmns"),
        };
        let mut words = self.0.iter();
        while let Some(word) = words.next() {
            let Some(letters) = word.strip_prefix('-').filter(|letters| !letters.is_empty()) else {
                bail!(Invalid, "mkfsOptions: {word:?} is neither an option nor the value of one");
            };
            let mut rest = letters.trim_start_matches(|c| switches.contains(c)).chars();
            let Some(letter) = rest.next() else { continue };
            ensure!(
                with_value.contains(letter),
                Invalid,
                "mkfsOptions: -{letter} is not allowed for {filesystem}; allowed are the letters {switches}{with_value}"
            );
            let value = if rest.as_str().is_empty() { words.next().map(String::as_str) } else { Some(rest.as_str()) };
            let Some(value) = value else { bail!(Invalid, "mkfsOptions: -{letter} needs a value") };
            let elsewhere =
                |part: &&str| ["device=", "logdev=", "name=", "offset="].iter().any(|key| part.starts_with(key));
            if let Some(part) = value.split(',').find(elsewhere) {
                bail!(Invalid, "mkfsOptions: {part:?} would put part of the filesystem elsewhere");
            }
        }
        Ok(())
    }

    fn arguments(&self, filesystem: Filesystem, is_all_zeros: bool) -> Result<Vec<String>> {
        // A new image is all holes, so a discard pass would only cost time.
        let (mut arguments, defaults, force): (_, &[&str], _) = match filesystem {
            Filesystem::Ext4 if is_all_zeros => (vec![baseline::EXT4.to_owned()], &EXT4_DEFAULTS_ON_ZEROS, "-F"),
            Filesystem::Ext4 => (vec![baseline::EXT4.to_owned()], &EXT4_DEFAULTS, "-F"),
            Filesystem::Ext3 => (vec![baseline::EXT3.to_owned()], &["-m0", "-Enodiscard,lazy_journal_init=1"], "-F"),
            Filesystem::Xfs => {
                let usage = Program::new("mkfs.xfs").with_whole_output().finish()?.output;
                (baseline::xfs(&usage, &self.0, Version::running()), &["-K"], "-f")
            }
        };
        arguments.extend(defaults.iter().filter(|_| self.0.is_empty()).map(ToString::to_string));
        arguments.extend(self.0.iter().cloned());
        arguments.extend(self.0.iter().all(|word| word != force).then(|| force.to_owned()));
        Ok(arguments)
    }
}

/// Overwrites whatever the device holds.
pub fn mkfs(device: &Device, filesystem: Filesystem, options: &MkfsOptions, is_all_zeros: bool) -> Result<()> {
    options.check(filesystem)?;
    let arguments = options.arguments(filesystem, is_all_zeros)?;
    fail_point::named("stage.mkfs");
    step(format_args!("making an {filesystem} filesystem on {device}"));
    let program = Program::new(match filesystem {
        Filesystem::Ext4 | Filesystem::Ext3 => "mkfs.ext4",
        Filesystem::Xfs => "mkfs.xfs",
    });
    program.args(arguments).arg(device.path()).run().map_err(|error| {
        if options.0.is_empty() { error } else { error.with_kind(Kind::Precondition).about("check mkfsOptions") }
    })?;
    device.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(filesystem: Filesystem, text: &str) -> Result<()> {
        MkfsOptions::parse(text)?.check(filesystem)
    }

    #[test]
    fn options_that_shape_the_filesystem_pass() {
        assert_eq!(check(Filesystem::Ext4, " -m0  -qF -Ediscard -i 1024 -O ^has_journal -L -n\n"), Ok(()));
        assert_eq!(check(Filesystem::Xfs, "-K -d su=64k,sw=4 -mreflink=1"), Ok(()));
    }

    #[test]
    fn options_that_reach_elsewhere_are_refused() {
        for text in
            ["/dev/sda", "sda", "-qn", "-S", "-d etc", "-J device=LABEL=x", "-Eoffset=9", "-L", "--", "-", "-m0 1G"]
        {
            assert!(check(Filesystem::Ext4, text).is_err(), "{text}");
        }
        for text in ["-N", "-p proto", "-l size=1g,logdev=sdb", "-d name=sdb"] {
            assert!(check(Filesystem::Xfs, text).is_err(), "{text}");
        }
    }
}
