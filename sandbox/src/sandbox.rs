//! One rollout's sandbox, from its start to its removal.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use tokio::task::spawn_blocking;

use crate::bubblewrap;
use crate::command::{Command, Output};
use crate::container::Container;
use crate::gate::Gate;
use crate::init::Init;
use crate::layout::{Layout, Place};
use crate::plan::{Files, Kind, Plan};
use crate::shared::messages::{Request, Run, Start};

/// Without isolation, a process may have something outside its folder to clean up.
const GRACE_IN_A_FOLDER_MS: u64 = 5000;

/// A gateway's session, as its agent reaches it.
pub struct Session<'a> {
    /// It ends in `/v1`.
    pub base_url: &'a str,
    /// The session's own key.
    pub api_key: &'a str,
}

/// What was found at a path.
pub enum Content {
    /// There is no such file.
    Missing,
    /// The file has this many bytes, which is more than was asked for.
    TooLarge(u64),
    /// The whole file.
    Bytes(Vec<u8>),
}

/// A place in which one rollout's commands run.
pub struct Sandbox {
    kind: Kind,
    plan: Plan,
    layout: Layout,
    init: Init,
    container: Option<Container>,
    client: reqwest::Client,
    gate: OnceLock<Gate>,
    base_url: OnceLock<String>,
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Sandbox({:?})", self.kind)
    }
}

impl Sandbox {
    pub(crate) fn new(
        kind: Kind,
        plan: Plan,
        layout: Layout,
        init: Init,
        container: Option<Container>,
        client: reqwest::Client,
    ) -> Self {
        Self {
            kind,
            plan,
            layout,
            init,
            container,
            client,
            gate: OnceLock::new(),
            base_url: OnceLock::new(),
        }
    }

    /// Waits until it runs, connects it to the session, and puts its files in place.
    pub async fn start(&self, session: Option<Session<'_>>) -> Result<()> {
        let limits = &self.plan.limits;
        let mut start = Start {
            workdir: self.workdir(),
            shared: self.inside(Place::Work),
            gate: String::new(),
            max_memory_bytes: limits.memory_mib.unwrap_or(0) << 20,
            max_processes: limits.processes.unwrap_or(0),
            max_disk_bytes: limits.disk_mib.unwrap_or(0) << 20,
            writable_folders: self.writable_folders(),
            has_own_users: self.kind == Kind::Bubblewrap,
        };
        let Some(session) = session else {
            return self.init.ask(Request::Start(start)).await.map(drop);
        };

        let mut base_url = reqwest::Url::parse(session.base_url)?;
        if self.kind != Kind::Folder {
            let socket = self.layout.outside(Place::Given).join("gate");
            let gate = Gate::open(
                &socket,
                self.client.clone(),
                session.base_url,
                session.api_key,
            )?;
            self.gate.get_or_init(|| gate);
            start.gate = format!("{}/gate", self.inside(Place::Given));
        }
        let port = self.init.ask(Request::Start(start)).await?.port;
        if self.kind != Kind::Folder {
            base_url = format!("http://127.0.0.1:{port}{}", base_url.path()).parse()?;
        }
        self.base_url.get_or_init(|| base_url.into());

        self.place_files().await?;
        self.run_entry_point().await
    }

    /// Its kind.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The session's URL for commands. It ends in `/v1`.
    pub fn base_url(&self) -> &str {
        self.base_url.get().map_or("", String::as_str)
    }

    /// Where commands start, as they know it.
    pub fn workdir(&self) -> String {
        match (&self.container, self.plan.workdir.as_deref()) {
            (Some(container), Some("")) => match container.image.config.working_dir.as_str() {
                "" => "/".into(),
                own => own.into(),
            },
            (Some(_), Some(given)) => given.into(),
            _ => self.inside(Place::Work),
        }
    }

    /// Where the tests will be, as commands know it.
    pub fn tests(&self) -> String {
        self.inside(Place::Tests)
    }

    /// A path at which a command may leave a file for [`Self::read`].
    pub fn temporary_file(&self, name: &str) -> String {
        format!("{}/{name}", self.inside(Place::Temporary))
    }

    /// The rollout's folder on this machine.
    pub fn folder(&self) -> PathBuf {
        self.layout.outside(Place::Work)
    }

    /// Runs a command. An exit status other than 0 is no error.
    pub async fn run(&self, command: Command) -> Result<Output> {
        let mut variables = self.variables();
        variables.extend(command.variables);
        let program = command.words.first().cloned().unwrap_or_default();
        let run = Run {
            words: command.words,
            variables: variables.into_iter().map(assignment).collect(),
            user: self.user(command.user),
            input: command.input,
            timeout_ms: command.timeout.map_or(0, |it| it.as_millis().max(1) as u64),
        };
        let reply = self.init.ask(Request::Run(run)).await;
        let reply = reply.with_context(|| format!("cannot run `{program}` in the sandbox"))?;
        Ok(Output {
            status: ExitStatus::from_raw(reply.status as i32),
            has_timed_out: reply.has_timed_out,
            stdout: String::from_utf8_lossy(&reply.stdout).into_owned(),
            dropped_bytes: reply.dropped as usize,
            stderr: String::from_utf8_lossy(&reply.stderr).into_owned(),
        })
    }

    /// Makes a file that commands can read, and returns its path for them.
    pub fn give(&self, name: &str, content: &[u8]) -> Result<String> {
        std::fs::write(self.layout.outside(Place::Given).join(name), content)?;
        Ok(format!("{}/{name}", self.inside(Place::Given)))
    }

    /// Reads a file as a command would see it.
    pub async fn read(&self, path: &str, max_bytes: u64) -> Result<Content> {
        let path = path.into();
        let reply = self.init.ask(Request::Read { path, max_bytes }).await?;
        Ok(match reply.size {
            None => Content::Missing,
            Some(bytes) if bytes > max_bytes => Content::TooLarge(bytes),
            Some(_) => Content::Bytes(reply.stdout),
        })
    }

    /// Makes an empty folder that any command may write to, in place of whatever is there.
    pub async fn clear(&self, path: &str) -> Result<()> {
        let cleared = self.init.ask(Request::Clear { path: path.into() }).await;
        cleared
            .map(drop)
            .with_context(|| format!("cannot clear {path} in the sandbox"))
    }

    /// Ends every process in it, and returns once they are gone.
    pub async fn end_processes(&self) -> Result<()> {
        let grace_ms = if self.kind == Kind::Folder {
            GRACE_IN_A_FOLDER_MS
        } else {
            0
        };
        self.init.ask(Request::EndAll { grace_ms }).await.map(drop)
    }

    /// Ends every process, and only then puts the plan's tests in place, with copies of the
    /// files and folders `more` under their own names.
    pub async fn reveal_tests(&self, more: &[PathBuf]) -> Result<()> {
        self.end_processes().await?;
        let staged = match self.kind {
            Kind::Container(_) => self.layout.outside(Place::Given).join("tests"),
            Kind::Folder | Kind::Bubblewrap => self.layout.outside(Place::Tests),
        };
        if self.kind != Kind::Bubblewrap {
            self.clear(&self.tests()).await?;
        }
        let tests = self.plan.tests.clone();
        let more = more.to_vec();
        spawn_blocking(move || tests.write_with(&more, &staged)).await??;
        if self.container.is_some() {
            self.copy("tests", self.tests(), String::new()).await?;
        }
        let folders = vec![self.tests(), self.inside(Place::Given)];
        self.init.ask(Request::Unlink { folders }).await.map(drop)
    }

    /// Makes the rollout's folder safe for a program outside to read, and returns it.
    pub async fn hand_over(&self) -> Result<PathBuf> {
        let request = match self.kind {
            Kind::Folder => Request::Restore,
            Kind::Bubblewrap | Kind::Container(_) => Request::HandOver,
        };
        let handed = self.init.ask(request).await;
        handed.context("cannot read the rollout's folder")?;
        Ok(self.folder())
    }

    /// Ends it, and removes all of it. The rollout's folder is moved to `keep_at`, if that is given.
    pub async fn close(&self, keep_at: Option<&Path>) -> Result<()> {
        // A sandbox that is lost has no processes, and its folder is kept as it is.
        if self.kind == Kind::Folder || keep_at.is_some() {
            let _ = self.end_processes().await;
        }
        if keep_at.is_some() {
            let _ = self.hand_over().await;
        }
        if !self.init.close().await
            && let Some(container) = &self.container
        {
            container.remove().await;
        }
        let kept = match keep_at {
            Some(path) => self.layout.keep(path).await,
            None => Ok(()),
        };
        self.layout.remove().await?;
        kept
    }

    async fn place_files(&self) -> Result<()> {
        let mut staged = self.folder();
        if self.container.is_some() {
            // The image's user may be anyone. On this machine, the folder above keeps others out.
            std::fs::set_permissions(&staged, std::fs::Permissions::from_mode(0o777))?;
            staged = self.layout.outside(Place::Given).join("files");
        }
        let files: Files = self.plan.files.clone();
        if files.is_empty() {
            return Ok(());
        }
        spawn_blocking(move || files.write_with(&[], &staged)).await??;
        if self.container.is_some() {
            self.copy("files", self.workdir(), self.user(None)).await?;
        }
        Ok(())
    }

    /// Copies a folder of what was given, within the sandbox.
    async fn copy(&self, name: &str, to: String, user: String) -> Result<()> {
        let from = format!("{}/{name}", self.inside(Place::Given));
        let copied = self.init.ask(Request::Copy { from, to, user }).await;
        copied
            .map(drop)
            .with_context(|| format!("cannot copy the {name} into the container"))
    }

    /// An entry point starts an image's services, and then the command that it is given.
    async fn run_entry_point(&self) -> Result<()> {
        let image = self.container.as_ref().map(|container| &container.image);
        let words = image
            .and_then(|image| image.config.entrypoint.clone())
            .unwrap_or_default();
        if words.is_empty() || !self.plan.runs_entry_point {
            return Ok(());
        }
        let mut command = Command::new(words);
        command.words.extend(["sh", "-c", "true"].map(String::from));
        command.user = Some(String::new());
        let output = self.run(command).await?;
        ensure!(
            output.status.success(),
            "the image's entry point failed: {}",
            output.tail(2000)
        );
        Ok(())
    }

    fn inside(&self, place: Place) -> String {
        match self.kind {
            Kind::Folder => self.layout.outside(place).to_string_lossy().into_owned(),
            Kind::Bubblewrap | Kind::Container(_) => place.inside().into(),
        }
    }

    fn user(&self, asked: Option<String>) -> String {
        let Some(container) = &self.container else {
            return String::new();
        };
        let user = asked
            .or(self.plan.user.clone())
            .filter(|user| !user.is_empty());
        user.unwrap_or(container.image.config.user.clone())
    }

    fn variables(&self) -> BTreeMap<String, Option<String>> {
        let mut variables = BTreeMap::new();
        if self.kind == Kind::Bubblewrap {
            variables = bubblewrap::variables();
        }
        variables.extend(self.plan.variables.clone());
        variables.insert("RLLM_WORKDIR".into(), self.workdir());
        variables
            .into_iter()
            .map(|(name, value)| (name, Some(value)))
            .collect()
    }

    fn writable_folders(&self) -> Vec<String> {
        let mut folders = vec![self.workdir()];
        if folders == ["/"] {
            folders.clear();
        }
        for place in [
            Place::Work,
            Place::Home,
            Place::Temporary,
            Place::SharedMemory,
        ] {
            if !folders.contains(&self.inside(place)) {
                folders.push(self.inside(place));
            }
        }
        folders
    }
}

fn assignment((name, value): (String, Option<String>)) -> String {
    match value {
        Some(value) => format!("{name}={value}"),
        None => name,
    }
}
