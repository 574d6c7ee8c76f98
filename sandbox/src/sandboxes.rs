//! Makes a run's sandboxes, and holds what they share.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rllm_common::process::scratch_folder;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::bubblewrap;
use crate::container::{self, Container};
use crate::image::{Engine, Images};
use crate::init::{self, Init};
use crate::layout::Layout;
use crate::plan::{Kind, Plan};
use crate::program::pyenv_version;
use crate::sandbox::Sandbox;
use crate::view::{Mount, View};

/// A socket's whole path may have 107 bytes.
const LONGEST_SCRATCH_PATH: usize = 95;

/// Makes sandboxes of one kind.
pub struct Sandboxes {
    kind: Kind,
    engine_arguments: Vec<String>,
    /// The folder with the first process's program.
    scratch: TempDir,
    view: Mutex<View>,
    /// What follows from the view, until that changes.
    mounts: Mutex<Option<Arc<[Mount]>>>,
    images: Images,
    /// Tells this run's containers from others, also after a resume.
    run: Mutex<String>,
    leftovers_removed: OnceCell<()>,
    client: reqwest::Client,
    pyenv_version: Option<String>,
}

impl Sandboxes {
    /// `engine_arguments` are added to each `podman run` or `docker run`.
    pub fn new(kind: Kind, engine_arguments: Vec<String>) -> Result<Self> {
        ensure!(
            cfg!(static_init) || !matches!(kind, Kind::Container(_)),
            "this program was built without a static libc, which containers need; install one, \
             such as `glibc-static`, and build it again from scratch"
        );
        let mut view = View::default();
        if kind == Kind::Bubblewrap {
            view.show_system();
        }
        view.hide(&std::env::home_dir().unwrap_or_default());
        // The other rollouts' folders lie there.
        view.hide(&std::env::temp_dir());
        let sandboxes = Self {
            kind,
            engine_arguments,
            scratch: scratch_folder().context("cannot make a temporary folder")?,
            view: Mutex::new(view),
            mounts: Mutex::default(),
            images: Images::new(),
            pyenv_version: match kind {
                Kind::Container(_) => None,
                _ => pyenv_version(),
            },
            run: Mutex::default(),
            leftovers_removed: OnceCell::new(),
            client: reqwest::Client::builder()
                .no_proxy()
                .redirect(reqwest::redirect::Policy::none())
                .build()?,
        };
        let mut options = std::fs::File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o755)
            .open(sandboxes.init())?;
        file.write_all(init::PROGRAM)?;
        Ok(sandboxes)
    }

    /// The kind that it makes.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Lets isolated sandboxes read a path of this machine, under the same name.
    pub fn show(&self, path: &Path) {
        self.view.lock().show(path);
        *self.mounts.lock() = None;
    }

    /// Keeps a path from them, even if a folder that holds it is shown.
    pub fn hide(&self, path: &Path) {
        self.view.lock().hide(path);
        *self.mounts.lock() = None;
    }

    /// Returns a path that was both shown and hidden by name, and so is shown.
    pub fn conflict(&self) -> Option<PathBuf> {
        self.view.lock().conflict().map(PathBuf::from)
    }

    /// Returns a hidden path that lies in `folder`.
    pub fn hidden_in(&self, folder: &Path) -> Option<PathBuf> {
        self.view.lock().hidden_in(folder).map(PathBuf::from)
    }

    /// Names the run, which only one process may be running, by its folder. That is hidden too.
    pub fn belong_to(&self, run_id: &str, folder: &Path) {
        let real = folder.canonicalize().unwrap_or(folder.into());
        let hash = xxhash_rust::xxh3::xxh3_64(real.as_os_str().as_encoded_bytes());
        *self.run.lock() = format!("{run_id}-{hash:016x}");
        self.hide(folder);
    }

    /// Finds out whether such sandboxes work here, by making one.
    pub async fn probe(&self, plan: &Plan) -> Result<()> {
        ensure!(
            self.scratch.path().as_os_str().len() <= LONGEST_SCRATCH_PATH,
            "the path in `TMPDIR` is too long for the sockets that go there"
        );
        if let (Kind::Container(engine), None) = (self.kind, &plan.image) {
            return engine.run(["info"]).await.map(drop);
        }
        let sandbox = self.launch(plan.clone()).await?;
        let started = sandbox.start(None).await;
        sandbox.close(None).await?;
        started
    }

    /// Prepares the plan's image, and launches a sandbox. Whoever gets one must start and close it.
    pub async fn launch(&self, mut plan: Plan) -> Result<Sandbox> {
        if let Some(version) = &self.pyenv_version {
            plan.variables
                .entry("PYENV_VERSION".into())
                .or_insert(version.clone());
        }
        let container = match self.kind {
            Kind::Container(engine) => Some(self.container(engine, &plan).await?),
            Kind::Folder | Kind::Bubblewrap => None,
        };
        let layout = Layout::new()?;
        let init = self.init();
        let mounts = self.mounts();
        let command = match &container {
            Some(container) => {
                container.command(&init, &layout, &mounts, &plan, &self.engine_arguments)
            }
            None if self.kind == Kind::Folder => Command::new(init),
            None => bubblewrap::command(&init, &layout, &mounts, plan.has_network),
        };
        let init = Init::start(command, Arc::clone(&layout.scratch))?;
        Ok(Sandbox::new(
            self.kind,
            plan,
            layout,
            init,
            container,
            self.client.clone(),
        ))
    }

    async fn container(&self, engine: Engine, plan: &Plan) -> Result<Container> {
        let run = self.run.lock().clone();
        if !run.is_empty() {
            let remove = || container::remove_leftovers(engine, &run);
            self.leftovers_removed.get_or_try_init(remove).await?;
        }
        let source = plan.image.as_ref().context("a container needs an image")?;
        Ok(Container {
            engine,
            name: format!("rllm-{}", uuid::Uuid::new_v4()),
            image: self.images.get(engine, source).await?,
            run,
        })
    }

    fn init(&self) -> PathBuf {
        self.scratch.path().join("init")
    }

    fn mounts(&self) -> Arc<[Mount]> {
        let mut mounts = self.mounts.lock();
        Arc::clone(mounts.get_or_insert_with(|| self.view.lock().mounts().into()))
    }
}
