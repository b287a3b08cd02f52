//! Earlier releases of the driver, which `scripts/lab/build-release` builds from git history.

use std::process::Command;

use super::{Driver, Lab, optional_path, shell};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    V0_1,
    V0_2,
}

impl Release {
    /// The release that must be able to run beside this version during a rolling upgrade.
    pub const LAST: Self = Self::V0_2;

    /// The release's program, with the lab's config.
    pub fn command(self, lab: &Lab) -> Command {
        let variable = match self {
            Self::V0_1 => "RBD_CSI_0_1",
            Self::V0_2 => "RBD_CSI_0_2",
        };
        let Some(program) = optional_path(variable) else { panic!("{variable} is not set; run scripts/test") };
        let mut command = Command::new(program);
        command.args(lab.command().get_args()).envs(lab.environment.clone());
        if self == Self::V0_1 && shell("ldd /usr/bin/rbd-fuse").contains("libfuse3") {
            let stand_ins = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver/support/stand-ins");
            command.env("PATH", format!("{stand_ins}:{}", std::env::var("PATH").unwrap()));
        }
        command
    }

    pub fn driver(self, lab: &Lab, flags: &[&str]) -> Driver {
        let mut command = self.command(lab);
        command.args(flags);
        Driver::start(&lab.path(""), command)
    }
}
