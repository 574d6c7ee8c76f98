//! The command lines that start a sandbox as a container, and that remove containers.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::image::{Engine, Image};
use crate::layout::{INIT, Layout, Place};
use crate::plan::Plan;
use crate::view::Mount;

/// Each container has its run under this label, so that a resume can find what was left.
const RUN_LABEL: &str = "rllm.run";

pub(crate) struct Container {
    pub engine: Engine,
    pub name: String,
    pub image: Image,
    /// Tells its run from all others.
    pub run: String,
}

impl Container {
    /// The engine removes the container once its first process ends, even if we are gone by then.
    pub fn command(
        &self,
        init: &Path,
        layout: &Layout,
        mounts: &[Mount],
        plan: &Plan,
        extra_arguments: &[String],
    ) -> Command {
        let mut command = Command::new(self.engine.program());
        command.args([
            "run",
            "--rm",
            "--interactive",
            "--pull=never",
            "--log-driver=none",
        ]);
        command.args([
            "--name",
            &self.name,
            "--label",
            &format!("{RUN_LABEL}={}", self.run),
        ]);
        // The first process is root, so that it can run each command as any user.
        command.args([
            "--user=0:0",
            "--workdir=/",
            "--init=false",
            "--no-healthcheck",
            "--entrypoint",
            INIT,
        ]);
        // Under SELinux a container could not otherwise read what is mounted into it.
        command.args(["--security-opt", "label=disable"]);
        if self.engine == Engine::Podman {
            // A proxy's address may hold a password.
            command.arg("--http-proxy=false");
        }
        if !plan.has_network {
            command.arg("--network=none");
        }

        let limits = &plan.limits;
        command.args(limits.memory_mib.map(|mib| format!("--memory={mib}m")));
        command.args(limits.cpus.map(|cpus| format!("--cpus={cpus}")));
        // The first process enforces the limit itself, and needs threads to do so.
        command.args(
            limits
                .processes
                .map(|most| format!("--pids-limit={}", 2 * most + 128)),
        );

        command.arg(bind(&layout.outside(Place::Work), Place::Work.inside(), ""));
        command.arg(bind(
            &layout.outside(Place::Given),
            Place::Given.inside(),
            ",readonly",
        ));
        command.arg(bind(init, INIT, ",readonly"));
        for mount in mounts {
            let source = match mount {
                Mount::Show(path) => path,
                // In a container the tests never go here, so it stays empty.
                Mount::HideFolder(_) => &layout.outside(Place::Tests),
                Mount::HideFile(_) => Path::new("/dev/null"),
            };
            command.arg(bind(source, &mount.path().to_string_lossy(), ",readonly"));
        }
        command.args(extra_arguments).arg(&self.image.id);
        command
    }

    /// Removes a container that did not end in good order.
    pub async fn remove(&self) {
        // It is an error if it has gone meanwhile.
        let _ = self
            .engine
            .run(["rm", "--force", "--volumes", &self.name])
            .await;
    }
}

/// The option's fields are CSV, so quotes keep a comma in a path from starting another.
fn bind(source: &Path, target: &str, options: &str) -> String {
    let field = |name: &str, path: &str| {
        if path.contains([',', '"']) {
            return format!("\"{name}={}\"", path.replace('"', "\"\""));
        }
        format!("{name}={path}")
    };
    let source = field("source", &source.to_string_lossy());
    format!(
        "--mount=type=bind,{source},{}{options}",
        field("target", target)
    )
}

/// Removes the containers that an earlier start of this run has left.
pub(crate) async fn remove_leftovers(engine: Engine, run: &str) -> Result<()> {
    let filter = format!("label={RUN_LABEL}={run}");
    let listed = engine
        .run(["ps", "--all", "--quiet", "--filter", &filter])
        .await?;
    for id in listed.split_whitespace() {
        let _ = engine.run(["rm", "--force", "--volumes", id]).await;
    }
    Ok(())
}
