//! Making a filesystem. Whether that is allowed is decided above this layer.

use super::Filesystem;
use crate::error::{Kind, Result, bail, ensure};
use crate::host::Device;
use crate::host::kernel::Version;
use crate::host::program::Program;
use crate::progress::step;

/// Features that mkfs turns on by itself: the name, the first kernel that can mount it, and the
/// option that turns it off.
const EXT4_NOVELTIES: [(&str, Version, &str); 1] = [("orphan_file", Version(5, 15), "-O^orphan_file")];
const XFS_NOVELTIES: [(&str, Version, &str); 4] = [
    ("reflink", Version(4, 16), "-mreflink=0"),
    ("bigtime", Version(5, 10), "-mbigtime=0"),
    ("inobtcount", Version(5, 10), "-minobtcount=0"),
    ("nrext64", Version(5, 19), "-inrext64=0"),
];

/// The words of the `mkfsOptions` parameter. If there are any, they replace the defaults.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct MkfsOptions(Vec<String>);

impl MkfsOptions {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(!text.contains(['/', '\0']), Invalid, "mkfsOptions must not name a file or a device");
        Ok(Self(text.split_whitespace().map(str::to_owned).collect()))
    }

    /// Admits only options that shape the new filesystem: none that reads or writes anything
    /// else, makes no filesystem, or takes the place of the device.
    pub fn check(&self, filesystem: Filesystem) -> Result<()> {
        let (switches, with_value) = match filesystem {
            Filesystem::Ext4 => ("DFjqv", "bCeEgGiIJLmNoOTU"),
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

    fn arguments(&self, filesystem: Filesystem, kernel: Version) -> Vec<&str> {
        // A new image is all holes, so a discard pass would only cost time.
        let (defaults, force, novelties): (&[&str], _, &[_]) = match filesystem {
            Filesystem::Ext4 => (&["-m0", "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1"], "-F", &EXT4_NOVELTIES),
            Filesystem::Xfs => (&["-K"], "-f", &XFS_NOVELTIES),
        };
        let mut arguments =
            if self.0.is_empty() { defaults.to_vec() } else { self.0.iter().map(String::as_str).collect() };
        let is_wanted = |feature| self.0.iter().any(|word| word.contains(feature));
        arguments.extend(
            novelties.iter().filter(|(name, since, _)| kernel < *since && !is_wanted(name)).map(|(.., off)| off),
        );
        if !arguments.contains(&force) {
            arguments.push(force);
        }
        arguments
    }
}

/// Overwrites whatever the device holds.
pub fn mkfs(device: &Device, filesystem: Filesystem, options: &MkfsOptions) -> Result<()> {
    options.check(filesystem)?;
    step(format_args!("making an {filesystem} filesystem on {device}"));
    let program = Program::new(match filesystem {
        Filesystem::Ext4 => "mkfs.ext4",
        Filesystem::Xfs => "mkfs.xfs",
    });
    program.args(options.arguments(filesystem, Version::running())).arg(device.path()).run().map_err(|error| {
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

    #[test]
    fn features_that_the_kernel_lacks_are_off_unless_asked_for() {
        let none = MkfsOptions::default();
        assert_eq!(none.arguments(Filesystem::Xfs, Version(6, 1)), ["-K", "-f"]);
        assert_eq!(none.arguments(Filesystem::Xfs, Version(5, 10)), ["-K", "-inrext64=0", "-f"]);
        let own = MkfsOptions::parse("-i nrext64=1").unwrap();
        assert_eq!(own.arguments(Filesystem::Xfs, Version(5, 10)), ["-i", "nrext64=1", "-f"]);
    }
}
