//! Earlier releases of the driver, which `scripts/lab/build-release` builds from git history.

use std::process::Command;

use serde_json::Value;

use super::{Driver, Lab, optional_path, output_of, shell};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    V0_1,
    V0_2,
}

impl Release {
    /// The release that must be able to run beside this version during a rolling upgrade.
    pub const LAST: Self = Self::V0_2;

    /// Returns a command that runs the release's program with the lab's config.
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

    /// Runs an operator's command, which must succeed, and returns its JSON output.
    #[track_caller]
    pub fn ask(self, lab: &Lab, arguments: &[&str]) -> Value {
        serde_json::from_str(&output_of(self.command(lab).arg("--v=0").args(arguments).arg("--output=json"))).unwrap()
    }

    /// Runs an operator's command up to the named fail point, and kills it there.
    #[track_caller]
    pub fn kill_command_at(self, lab: &Lab, point: &str, arguments: &[&str]) {
        let mut running = lab.start_program(self.command(lab), arguments, &[("RBD_CSI_STOP_BEFORE", point)]);
        assert!(running.is_interrupted(), "{arguments:?} never came to {point}");
    }
}
