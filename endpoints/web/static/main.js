import "./banner.js";
import "./chat/chat.js";
import "./history/backup.js";
import "./history/list.js";
import "./key.js";
import "./models/download.js";
import "./models/fit.js";
import "./models/load.js";
import "./models/loaded.js";
import "./navigation.js";
import "./panel/folding.js";
import "./panel/gauges.js";
import "./panel/theme.js";
import "./text/text.js";
import { refresh } from "./status.js";

refresh();
