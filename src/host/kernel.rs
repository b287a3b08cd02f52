//! What the running kernel can do.

use std::path::Path;

use super::program::Program;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Version(pub u32, pub u32);

impl Version {
    pub fn running() -> Self {
        let name = rustix::system::uname();
        let release = name.release().to_string_lossy();
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|digits| digits.parse().unwrap_or(0));
        Self(numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

/// Loads the module unless `sign` shows that it is there, and says whether it is now.
pub fn has_module(name: &str, sign: &str) -> bool {
    if !Path::new(sign).exists()
        && let Err(cause) = Program::new("modprobe").arg(name).run()
    {
        tracing::debug!("{cause}");
    }
    Path::new(sign).exists()
}
