from enum import StrEnum


def _enum(name, values):
    return StrEnum(name, {value.upper(): value for value in values.split()})


JobState = _enum(
    "JobState", "Undefined Submitted Dispatched Setup Running Completed Canceled Failed"
)
JobResult = _enum("JobResult", "Undefined Pending Successful Unsuccessful Error Aborted")
LogUploadStatus = _enum("LogUploadStatus", "Undefined InProgress Completed Failed NoLogs")
JobType = _enum("JobType", "Undefined Automated Interactive")
JobMode = _enum("JobMode", "Undefined Application")
TestFramework = _enum("TestFramework", "Undefined Appium Bash PowerShell Monkey")
ArtifactType = _enum("ArtifactType", "TestScript TestPackage TestLog")
JobSubmissionParameter = _enum("JobSubmissionParameter", "WifiEnabled ScreenAlwaysOn SshOnly")
